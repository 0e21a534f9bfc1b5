/**
 * The only file that knows which FFI library we use. Addresses are plain numbers everywhere:
 * user space ends at 2^48, and a number crosses into C faster than a Buffer or a BigInt.
 */
import { isMainThread } from 'node:worker_threads';
import type Koffi from 'koffi';
import { DatError } from '../support/errors.js';
import { requireLazily } from '../support/own-files.js';

export type NativeArgument = number | bigint | string | ArrayBufferView | null;

/** Declare a pointer as `uintptr_t` to pass or get a number, and as `void *` to pass a view. */
export type NativeFunction = (...args: NativeArgument[]) => number;

const RTLD_NOW_NODELETE = 0x2 | 0x1000;
let loaded: typeof Koffi | undefined;

function koffi(): typeof Koffi {
  if (loaded === undefined) {
    loaded = loadKoffi();
    if (!isMainThread) keepLoaded(loaded);
  }
  return loaded;
}

function loadKoffi(): typeof Koffi {
  const { platform, arch } = process;
  // koffi loads on many more, but our system calls and struct layouts hold only on these.
  if (platform !== 'linux' || (arch !== 'x64' && arch !== 'arm64')) {
    const message = `udapl runs only on Linux (x64 and arm64), and this is ${platform} (${arch})`;
    throw new DatError('DAT_PROVIDER_NOT_FOUND', message);
  }
  try {
    return requireLazily('koffi') as typeof Koffi;
  } catch (cause) {
    const { code, name, message: lines } = cause as NodeJS.ErrnoException;
    const [detail] = lines.split('\n');
    const remedy =
      code === 'ERR_DLOPEN_DISABLED' || name === 'NotCapable'
        ? "allow addons, with Node's --allow-addons or Deno's --allow-all"
        : 'install udapl on this platform with its optional dependencies, and keep koffi beside a bundle';
    const message = `udapl could not load koffi, its native addon (${detail}); ${remedy}`;
    throw new DatError('DAT_PROVIDER_NOT_FOUND', message, { cause });
  }
}

/**
 * Throws unless native calls can be made here. Each entry point's first call starts with this, so
 * that the failure is not taken for that of one library or one device.
 */
export function checkPlatform(): void {
  koffi();
}

/**
 * Keeps koffi's addon loaded: Node unloads a worker's addons when the worker ends, while libuv may
 * still call into them.
 */
function keepLoaded(ffi: typeof Koffi): void {
  const dlopen = ffi.load(null).func('uintptr_t dlopen(const char *, int)');
  for (const path of Object.keys(requireLazily.cache)) {
    if (path.endsWith('koffi.node')) dlopen(path, RTLD_NOW_NODELETE);
  }
}

/**
 * Describes a library's functions by their C prototypes. Returns a getter for them, whose first
 * call loads the library, or throws if the library is not installed. A null soname means the
 * process's own libc.
 */
export function lazyLibrary<Name extends string>(
  soname: string | null,
  prototypes: Record<Name, string>,
): () => Record<Name, NativeFunction> {
  let functions: Record<Name, NativeFunction> | undefined;
  const bind = (): Record<Name, NativeFunction> => (functions ??= loadLibrary(soname, prototypes));
  if (isMainThread) return bind;
  unbound.set(soname, [...(unbound.get(soname) ?? []), bind]);
  return () => functions ?? (bindAll(soname), bind());
}

/** In a worker, the groups of functions that are still to be bound, by their library. */
const unbound = new Map<string | null, (() => unknown)[]>();

/**
 * Binds every declared function of a library at once. koffi aborts the process if a worker is
 * terminated while it binds a function, and this confines that risk to the opening of an adapter.
 */
function bindAll(soname: string | null): void {
  for (const bind of unbound.get(soname)?.splice(0) ?? []) {
    try {
      bind();
    } catch {
      // A group of functions that this system lacks throws again when it is first used.
    }
  }
}

// Keeps every library's handle alive: koffi unloads a library whose handle is garbage collected,
// and open devices hold pointers into the library.
const libraries: unknown[] = [];

function loadLibrary<Name extends string>(
  soname: string | null,
  prototypes: Record<Name, string>,
): Record<Name, NativeFunction> {
  const library = koffi().load(soname);
  libraries.push(library);
  const entries = Object.entries<string>(prototypes).map(([name, c]) => [name, library.func(c)]);
  return Object.fromEntries(entries) as Record<Name, NativeFunction>;
}

/** Binds a function pointer. Bind once and keep the result: binding is slow, calling is not. */
export function functionAt(address: number, result: string, parameters: string[]): NativeFunction {
  return koffi().decode(BigInt(address), koffi().proto(result, parameters)) as NativeFunction;
}

/**
 * Calls a function on a thread of libuv's pool. The process cannot exit until the call returns, and
 * the caller must keep the arguments alive.
 */
export function callOffThread(native: NativeFunction, ...args: NativeArgument[]): Promise<number> {
  return new Promise((resolve, reject) => {
    (native as unknown as { async(...given: unknown[]): void }).async(
      ...args,
      (error: Error | null, result: number) => (error ? reject(error) : resolve(result)),
    );
  });
}

/** Sets the size of the stack of `callOffThread`. Call it before any library is loaded. */
export function setOffThreadStack(size: number): void {
  koffi().config({ async_stack_size: size });
}

/** The errno of the last native call. Read it before making another. */
export function errno(): number {
  return koffi().errno();
}

/** Returns a buffer over native memory. The caller guarantees that the range stays mapped. */
export function bufferAt(address: number, length: number): ArrayBuffer {
  return koffi().view(BigInt(address), length);
}

/**
 * Returns the address of a view's first byte. V8 never moves a buffer once its address is taken.
 */
export function addressOf(view: ArrayBufferView): number {
  return Number(koffi().address(view));
}

/** The zero-terminated string at an address. */
export function stringAt(address: number): string {
  return koffi().decode.string(BigInt(address));
}

let environment: number | undefined;

/** This thread's `napi_env`. */
export function napiEnvironment(): number {
  return (environment ??= Number((koffi().node as unknown as { env: bigint }).env));
}
