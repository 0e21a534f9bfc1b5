/** The client calls of libpmix. Each runs on a thread of libuv's pool, and may block it for ever. */
import { lazyAddress } from '../exit-hooks.js';
import { array, constants, struct, u16, u32, u64, u8 } from '../layout.js';
import { addressOf, callOffThread, lazyLibrary, type NativeArgument, stringAt } from '../native.js';

const PMIX_SONAME = 'libpmix.so.2';

const pmix = lazyLibrary(PMIX_SONAME, {
  PMIx_Init: 'int PMIx_Init(void *, void *, size_t)',
  PMIx_Put: 'int PMIx_Put(uint8_t, const char *, void *)',
  PMIx_Commit: 'int PMIx_Commit()',
  PMIx_Fence: 'int PMIx_Fence(void *, size_t, void *, size_t)',
  PMIx_Get: 'int PMIx_Get(void *, const char *, void *, size_t, void *)',
  PMIx_Abort: 'int PMIx_Abort(int, const char *, void *, size_t)',
  PMIx_Finalize: 'int PMIx_Finalize(void *, size_t)',
  PMIx_Register_event_handler:
    'int PMIx_Register_event_handler(void *, size_t, void *, size_t, uintptr_t, void *, void *)',
  PMIx_Error_string: 'uintptr_t PMIx_Error_string(int)',
});

const libc = lazyLibrary(null, {
  free: 'void free(uintptr_t)',
  memcpy: 'uintptr_t memcpy(void *, uintptr_t, size_t)',
});

const { PMIX_BOOL, PMIX_STRING, PMIX_UINT32, PMIX_GLOBAL, PMIX_RANK_WILDCARD } = constants({
  PMIX_BOOL: 1,
  PMIX_STRING: 3,
  PMIX_UINT32: 14,
  PMIX_GLOBAL: 3,
  PMIX_RANK_WILDCARD: 2 ** 32 - 2,
});
/** Before PMIx 4, a lost connection was `PMIX_ERR_LOST_CONNECTION_TO_SERVER`. */
const LOST_CONNECTION = Int32Array.from(
  Object.values(
    constants({ PMIX_ERR_LOST_CONNECTION: -61, PMIX_ERR_LOST_CONNECTION_TO_SERVER: -101 }),
  ),
);
const JOB_SIZE = 'pmix.job.size';
const COLLECT_DATA = 'pmix.collect';

const proc = struct('pmix_proc_t', { nspace: array(u8, 256), rank: u32 });
const value = struct('pmix_value_t', { type: u16, data: array(u64, 3) });
const info = struct('pmix_info_t', { key: array(u8, 512), flags: u32, value });

/** This process, as `init` has filled it in. */
const self = Buffer.alloc(proc.size);
/** Memory that libpmix is reading, which must not be collected meanwhile. */
const inUse = new Set<unknown>();

async function call(name: keyof ReturnType<typeof pmix>, ...args: NativeArgument[]): Promise<void> {
  inUse.add(args);
  const status = await callOffThread(pmix()[name], ...args);
  inUse.delete(args);
  if (status < 0) throw new Error(`${name} failed: ${stringAt(pmix().PMIx_Error_string(status))}`);
}

/** Returns the `data` of a rank's value. */
async function getData(key: string, rank: number, type: number): Promise<Buffer> {
  const owner = Buffer.from(self);
  owner.writeUInt32LE(rank, proc.at.rank);
  const address = new BigUint64Array(1);
  await call('PMIx_Get', owner, key, null, 0, address);
  const copy = Buffer.alloc(value.size);
  libc().memcpy(copy, Number(address[0]), value.size);
  libc().free(Number(address[0]));
  if (copy.readUInt16LE(value.at.type) === type) return copy.subarray(value.at.data);
  throw new Error(`PMIx_Get returned ${key} with another type`);
}

/** Connects to the launcher, and returns the size of the job. */
export async function init(): Promise<number> {
  try {
    pmix();
  } catch (cause) {
    const remedy = "install it, or put the launcher's own copy in LD_LIBRARY_PATH";
    const message = `${PMIX_SONAME} cannot be loaded (${(cause as Error).message}); ${remedy}`;
    throw new Error(message, { cause });
  }
  await call('PMIx_Init', self, null, 0);
  return (await getData(JOB_SIZE, PMIX_RANK_WILDCARD, PMIX_UINT32)).readUInt32LE();
}

/** Ends this process if the launcher goes. The handler is libc's `_exit`, which needs no JavaScript. */
export function exitWithLauncher(): Promise<void> {
  const codes = [LOST_CONNECTION, LOST_CONNECTION.length];
  const exit = lazyAddress(null, '_exit')();
  return call('PMIx_Register_event_handler', ...codes, null, 0, exit, null, null);
}

export async function put(key: string, text: string): Promise<void> {
  // The string follows the struct, so that one reference keeps both.
  const entry = Buffer.alloc(value.size + Buffer.byteLength(text) + 1);
  entry.write(text, value.size);
  entry.writeUInt16LE(PMIX_STRING, value.at.type);
  entry.writeBigUInt64LE(BigInt(addressOf(entry) + value.size), value.at.data);
  await call('PMIx_Put', PMIX_GLOBAL, key, entry);
  await call('PMIx_Commit');
}

export async function get(key: string, rank: number): Promise<string> {
  const address = Number((await getData(key, rank, PMIX_STRING)).readBigUInt64LE());
  const text = address === 0 ? '' : stringAt(address);
  libc().free(address);
  return text;
}

/** A barrier, after which every rank can get what any has put. */
export function fence(): Promise<void> {
  const collect = Buffer.alloc(info.size);
  collect.write(COLLECT_DATA, info.at.key);
  collect.writeUInt16LE(PMIX_BOOL, info.at.value + value.at.type);
  collect.writeUInt8(1, info.at.value + value.at.data);
  return call('PMIx_Fence', null, 0, collect, 1);
}

export const abort = (status: number, message: string): Promise<void> =>
  call('PMIx_Abort', status, message, null, 0);

export const finalize = (): Promise<void> => call('PMIx_Finalize', null, 0);
