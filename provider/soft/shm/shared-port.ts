/**
 * `SO_REUSEPORT` for shared memory. An abstract name has only one owner, so each listener of a
 * shared port takes a numbered slot, and the connecting side picks one of the slots at random.
 *
 *     udapl/shm1/UID/PORT/slot/N       the marker: slot N is taken
 *     udapl/shm1/UID/PORT/ADDRESS/N    its listening socket
 *
 * Markers have no address and are cheap to test for, which keeps the scan of a port where nobody
 * listens short. The kernel frees both names when their owner dies, so no listener depends on another.
 */
import { randomInt } from 'node:crypto';
import { claimMarker, listenAtName, MarkerProbe } from '../../../ffi/libc/unix-socket.js';
import { closeDescriptor } from '../../../ffi/ownership.js';
import type { SystemError } from '../../../support/system-error.js';
import type { SocketAddress } from '../../attributes.js';
import { KERNEL_BACKLOG } from '../../sockets/acceptor.js';
import { markerPrefix, socketName } from './greeting.js';

const MAX_SLOTS = 1024;
/** Listeners that leave make gaps, so a scan ends only after this many free slots in a row. */
const SCAN_GAP = 64;

/** Listens in the lowest free slot. The caller must close both sockets. */
export function listenInFreeSlot(local: SocketAddress): { marker: number; listening: number } {
  for (let slot = 0; slot < MAX_SLOTS; slot++) {
    let marker: number | undefined;
    try {
      marker = claimMarker(`${markerPrefix(local.port)}${slot}`);
      return { marker, listening: listenAtName(`${socketName(local)}/${slot}`, KERNEL_BACKLOG) };
    } catch (error) {
      if (marker !== undefined) closeDescriptor(marker);
      if ((error as SystemError).code !== 'EADDRINUSE') throw error;
    }
  }
  throw new Error(`${MAX_SLOTS} listeners share the port already`);
}

function takenSlots(port: number): number[] {
  const prefix = markerPrefix(port);
  const slots: number[] = [];
  const probe = new MarkerProbe();
  for (let slot = 0, last = -1; slot <= last + SCAN_GAP && slot < MAX_SLOTS; slot++) {
    if (probe.finds(`${prefix}${slot}`)) slots.push((last = slot));
  }
  probe.close();
  return slots;
}

/** Yields each of an address's `names` with each of the port's taken slots, in a random order. */
export function* sharedNames(names: readonly string[], port: number): Generator<string> {
  const slots = takenSlots(port);
  for (const name of names) {
    const untried = [...slots];
    while (untried.length > 0) yield `${name}/${untried.splice(randomInt(untried.length), 1)[0]}`;
  }
}
