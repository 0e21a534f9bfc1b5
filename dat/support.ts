/**
 * What the protocol layers share with this one, so that they check arguments and wait as it does.
 * It reaches no provider, and is not an entry point of the package.
 */
import { addressOf } from '../ffi/native.js';
import { Backing } from './backing.js';
import { LocalMemoryRegion } from './local-memory-region.js';
import type { ProtectionZone } from './protection-zone.js';

export { bytesOf, checkChoice, checkInteger, checkOptions, NO_BYTES, show } from './arguments.js';
export { checkView, invalidParameter, invalidState, isGone, readOptions } from './arguments.js';
export { checkKeepAlive } from './connection-parameters.js';
export { checkWait, checkWaitOnly, handled, Pending, rejection } from './pending.js';
export { MAX_TIMEOUT, WAIT_OPTIONS } from './pending.js';
export { checkBoolean, checkObject, checkPrivateData } from './arguments.js';
export { checkParameters, checkTarget, PARAMETERS } from './connection-parameters.js';
export { DEFAULT_CONNECT_TIMEOUT_MS } from './connection.js';
export { QueueStream } from './event-stream.js';
export { connectionError } from './failures.js';
export { rejectionAsFull } from '../provider/full.js';
export { checkGroup, checkJoin } from './memberships.js';
export { describePeer, resolveAddresses, resolveHost, unknownHost } from './peer-names.js';
export { privateDataLimits } from './port-space.js';
export { MAX_BACKLOG } from './service-point.js';

/**
 * Like `zone.register`, but the buffer can still be transferred afterwards. The caller guarantees
 * that the zone is open, and that no user sees the memory until the region has closed.
 */
export function registerUnseen(zone: ProtectionZone, bytes: Uint8Array): LocalMemoryRegion {
  const backing = new Backing({ address: addressOf(bytes), length: bytes.length, bytes });
  return new LocalMemoryRegion(zone, backing, {});
}
