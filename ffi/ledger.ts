/**
 * What a worker thread holds natively. `worker.terminate()` runs no code in the worker, so the
 * list is kept in a memfd, where another thread can find it and release what is left.
 * On the main thread nothing is recorded: its end is the end of the process.
 */
import { readdirSync, readFileSync, readlinkSync, writeSync } from 'node:fs';
import { isMainThread, threadId } from 'node:worker_threads';
import { discardPages } from './lasting-addresses.js';
import { libc, MFD_CLOEXEC } from './libc.js';
import { lazyLibrary } from './native.js';
import { checked } from './system-error.js';
import { deallocateWindow } from './verbs.js';

type Release = (handle: number, length: number) => unknown;

function destructor(soname: string, name: string): Release {
  const library = lazyLibrary(soname, { destroy: `int ${name}(uintptr_t)` });
  return (handle) => library().destroy(handle);
}

const verbs = (name: string): Release => destructor('libibverbs.so.1', name);
const rdmacm = (name: string): Release => destructor('librdmacm.so.1', name);

/** In the order of release: children before parents, and memory after whatever may write it. */
const RELEASES = {
  window: deallocateWindow,
  'queue-pair': verbs('ibv_destroy_qp'),
  'address-handle': verbs('ibv_destroy_ah'),
  'cm-id': rdmacm('rdma_destroy_id'),
  'cm-channel': rdmacm('rdma_destroy_event_channel'),
  'shared-queue': verbs('ibv_destroy_srq'),
  registration: verbs('ibv_dereg_mr'),
  'completion-queue': verbs('ibv_destroy_cq'),
  'completion-channel': verbs('ibv_destroy_comp_channel'),
  domain: verbs('ibv_dealloc_pd'),
  context: verbs('ibv_close_device'),
  descriptor: (descriptor) => libc().close(descriptor),
  pages: discardPages,
} satisfies Record<string, Release>;

export type ResourceKind = keyof typeof RELEASES;

const KINDS = Object.keys(RELEASES) as ResourceKind[];
const ENTRY_WORDS = 3;
const VACANT = -1;

const nameOf = (thread: number): string => `udapl-ledger-${thread}`;
const slots = new Map<string, number>();
const vacantSlots: number[] = [];
let ledger: number | undefined;

/** Opens the ledger if need be, and says whether the entry is in it. */
function write(slot: number, kind: number, handle: number, length: number): boolean {
  const entry = Float64Array.of(kind, handle, length);
  const size = entry.byteLength;
  try {
    ledger ??= checked('memfd_create', libc().memfd_create(nameOf(threadId), MFD_CLOEXEC));
    return writeSync(ledger, entry, 0, size, slot * size) === size;
  } catch {
    return false;
  }
}

/**
 * Call after creating a resource. It never throws: with no descriptor to spare, or in a sandbox,
 * the resource goes unrecorded, and so leaks only if the worker is terminated.
 */
export function own(kind: ResourceKind, handle: number, length = 0): void {
  if (isMainThread) return;
  if (!write(vacantSlots.at(-1) ?? slots.size, KINDS.indexOf(kind), handle, length)) return;
  slots.set(`${kind} ${handle}`, vacantSlots.pop() ?? slots.size);
}

/** Call before destroying it: a leak is better than releasing it twice. */
export function disown(kind: ResourceKind, handle: number): void {
  if (isMainThread) return;
  const slot = slots.get(`${kind} ${handle}`);
  if (slot === undefined) return;
  write(slot, VACANT, 0, 0);
  slots.delete(`${kind} ${handle}`);
  vacantSlots.push(slot);
  if (slots.size === 0 && ledger !== undefined) {
    libc().close(ledger);
    ledger = undefined;
    vacantSlots.length = 0;
  }
}

/** Destroys an rdma-core object that was given to `own`, and passes on the call's result. */
export function destroy(kind: ResourceKind, handle: number): unknown {
  disown(kind, handle);
  return RELEASES[kind](handle, 0);
}

/** Closes a descriptor that was given to `own`. */
export function closeDescriptor(descriptor: number): void {
  disown('descriptor', descriptor);
  libc().close(descriptor);
}

function findLedger(thread: number): string | undefined {
  return readdirSync('/proc/self/fd').find((descriptor) => {
    try {
      return readlinkSync(`/proc/self/fd/${descriptor}`) === `/memfd:${nameOf(thread)} (deleted)`;
    } catch {
      return false; // Closed since it was listed.
    }
  });
}

/** Releases all that a thread still held. The caller guarantees that the thread has ended. */
export function releaseThread(thread: number): void {
  const descriptor = findLedger(thread);
  if (descriptor === undefined) return;
  const words = new Float64Array(
    Uint8Array.from(readFileSync(`/proc/self/fd/${descriptor}`)).buffer,
  );
  KINDS.forEach((kind, index) => {
    for (let at = 0; at + ENTRY_WORDS <= words.length; at += ENTRY_WORDS) {
      if (words[at] === index) RELEASES[kind](words[at + 1], words[at + 2]);
    }
  });
  libc().close(Number(descriptor));
}
