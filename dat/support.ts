/**
 * What the protocol layers share with this one, so that they check arguments and wait as it does.
 * It reaches no provider, and is not an entry point of the package.
 */
export { bytesOf, checkChoice, checkInteger, checkOptions, NO_BYTES, show } from './arguments.js';
export { checkView, invalidParameter, invalidState, isGone, readOptions } from './arguments.js';
export { checkKeepAlive } from '../support/connection-options.js';
export { checkWait, checkWaitOnly, handled, Pending, rejection } from '../runtime/pending.js';
export { MAX_TIMEOUT, WAIT_OPTIONS } from '../runtime/pending.js';
export { checkBoolean, checkObject, checkPrivateData } from './arguments.js';
export { checkParameters, checkTarget, PARAMETERS } from '../support/connection-options.js';
export { DEFAULT_CONNECT_TIMEOUT_MS } from './connection/connection.js';
export { QueueStream } from '../runtime/event-queue.js';
export { connectionError, rejectionAsFull } from './endpoint/failures.js';
export { checkGroup, checkJoin } from './datagram/memberships.js';
export { describePeer, resolveAddresses, resolveHost, unknownHost } from '../support/host-names.js';
export { privateDataLimits } from './connection/port-space.js';
export { registerUnseen } from './memory/protection-zone.js';
export { MAX_BACKLOG } from './connection/service-point.js';
