/**
 * Native calls that Node makes when this thread ends, however it ends: N-API's cleanup hooks. They
 * run newest first, need no JavaScript, and come before the thread's ArrayBuffers are freed.
 * `process.exit()` on the main thread skips them, and frees nothing before the kernel does.
 */
import { lazyLibrary, napiEnvironment } from './native.js';

const calls = lazyLibrary(null, {
  add: 'int napi_add_env_cleanup_hook(uintptr_t, uintptr_t, uintptr_t)',
  remove: 'int napi_remove_env_cleanup_hook(uintptr_t, uintptr_t, uintptr_t)',
  dlopen: 'uintptr_t dlopen(const char *, int)',
  dlsym: 'uintptr_t dlsym(uintptr_t, const char *)',
});

const RTLD_LAZY = 1;

/** Finds a function's address on first use. Its library is never unloaded after that. */
export function lazyAddress(soname: string | null, name: string): () => number {
  let address: number | undefined;
  return () => (address ??= calls().dlsym(calls().dlopen(soname, RTLD_LAZY), name));
}

/** Node aborts if a hook is added twice, and Deno if one is removed that was never added. */
const hooks = new Set<string>();

/** Registers the C function at `address`, to be called with `argument` when this thread ends. */
export function addExitHook(address: number, argument: number): void {
  // The hook exists already if other code has closed one of our descriptors, and its number is reused.
  removeExitHook(address, argument);
  hooks.add(`${address} ${argument}`);
  calls().add(napiEnvironment(), address, argument);
}

export function removeExitHook(address: number, argument: number): void {
  if (hooks.delete(`${address} ${argument}`)) calls().remove(napiEnvironment(), address, argument);
}
