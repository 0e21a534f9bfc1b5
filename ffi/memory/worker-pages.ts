/**
 * Frees the pages of a worker that has died. An exit hook cannot, since it passes only one argument
 * and `munmap` needs more. So each worker lists its address ranges in a memfd, which another thread
 * finds through /proc/self/fd once the worker has ended.
 *
 *     memfd:  | address | length | address | length | ...   float64s; a vacant slot has length 0
 *
 * A negative length marks memory that a user has seen. It keeps its addresses, since a byte stream or
 * `ArrayBuffer.transfer` can make a view of it that moves to another thread.
 */
import { closeSync, existsSync, openSync, readFileSync, readlinkSync } from 'node:fs';
import { basename } from 'node:path';
import { isMainThread, threadId } from 'node:worker_threads';
import { isBun, isDeno } from '../../support/js-runtime.js';
import { listSystemFolder } from '../../support/system-files.js';
import { constants } from '../layout.js';
import { checked } from '../libc/errno.js';
import { libc, MFD_CLOEXEC } from '../libc/libc.js';
import { discardPages } from './lasting-addresses.js';

const { LOCK_EX, LOCK_NB } = constants({ LOCK_EX: 2, LOCK_NB: 4 });

/**
 * Matches a list's memfd name, which holds its worker's `threadId` and then the kernel's thread id.
 */
const NAME = /^\/memfd:udapl-pages-(\d+)-(\d+) /;

/** The slot of each listed range, by its address. */
const slots = new Map<number, number>();
const vacantSlots: number[] = [];
let list: number | undefined;
let isFirstList = true;

const isRunning = (thread: number): boolean => existsSync(`/proc/self/task/${thread}`);

function openList(): number {
  const thread = basename(readlinkSync('/proc/thread-self'));
  // A worker pool replaces workers that die, so each new worker frees what earlier ones left.
  if (isFirstList) freeLists((_, other) => !isRunning(other));
  isFirstList = false;
  const name = `udapl-pages-${threadId}-${thread}`;
  return checked('memfd_create', libc().memfd_create(name, MFD_CLOEXEC));
}

/** Writes one slot, creating the list on first use. Returns whether that worked. */
function write(slot: number, address: number, length: number): boolean {
  const entry = Float64Array.of(address, length);
  const size = entry.byteLength;
  try {
    return libc().pwrite((list ??= openList()), entry, size, slot * size) === size;
  } catch {
    return false;
  }
}

/**
 * Records a range in this worker's list. If no descriptor is free, or a sandbox forbids the list,
 * the pages go unlisted, and leak if the worker dies.
 */
export function listPages(address: number, length: number, lasting: boolean): void {
  const slot = vacantSlots.at(-1) ?? slots.size;
  if (isMainThread || !write(slot, address, lasting ? -length : length)) return;
  vacantSlots.pop();
  slots.set(address, slot);
}

/** Call it before the range's addresses are given up. */
export function unlistPages(address: number): void {
  const slot = slots.get(address);
  if (slot === undefined) return;
  write(slot, 0, 0);
  slots.delete(address);
  vacantSlots.push(slot);
  if (slots.size === 0 && list !== undefined) {
    libc().close(list);
    list = undefined;
    vacantSlots.length = 0;
  }
}

/**
 * Frees the pages listed by the worker with this `threadId`, after its 'exit' event. Node has joined
 * the thread by then, but Deno and Bun may not have stopped it: its pages are then left to the next worker.
 */
export function freePagesOf(worker: number): void {
  freeLists((other, thread) => other === worker && !((isBun || isDeno) && isRunning(thread)));
}

function freeLists(hasEnded: (worker: number, thread: number) => boolean): void {
  for (const descriptor of listSystemFolder('/proc/self/fd')) {
    try {
      const name = readlinkSync(`/proc/self/fd/${descriptor}`);
      const match = NAME.exec(name);
      if (match && hasEnded(Number(match[1]), Number(match[2]))) freeList(Number(descriptor), name);
    } catch {
      // The descriptor has been closed since it was listed.
    }
  }
}

/**
 * Frees the pages in a list, and closes it. Several threads may find the same list, so this
 * proceeds only if it gets the `flock` and `descriptor` still refers to the list.
 */
function freeList(descriptor: number, name: string): void {
  const file = openSync(`/proc/self/fd/${descriptor}`, 'r');
  const isList = (each: number): boolean => readlinkSync(`/proc/self/fd/${each}`) === name;
  try {
    if (!isList(file) || libc().flock(file, LOCK_EX | LOCK_NB) !== 0 || !isList(descriptor)) return;
    const words = new Float64Array(Uint8Array.from(readFileSync(file)).buffer);
    for (let at = 0; at + 1 < words.length; at += 2) {
      const [address, length] = [words[at], words[at + 1]];
      if (length > 0) libc().munmap(address, length);
      else if (length < 0) discardPages(address, -length);
    }
    libc().close(descriptor);
  } finally {
    closeSync(file);
  }
}
