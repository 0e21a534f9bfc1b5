/**
 * What the protocol layers share with this one, so that they check arguments and wait as it does.
 * It reaches no provider, and is not an entry point of the package.
 */
export { bytesOf, checkChoice, checkInteger, checkOptions, NO_BYTES, show } from './arguments.js';
export { checkView, invalidParameter, invalidState, isGone, readOptions } from './arguments.js';
export { checkKeepAlive } from './connection-parameters.js';
export { checkWait, checkWaitOnly, handled, Pending, rejection } from './pending.js';
export { MAX_TIMEOUT, WAIT_OPTIONS } from './pending.js';
export { checkBoolean, checkObject, checkPrivateData } from './arguments.js';
export { checkParameters, checkTarget, PARAMETERS } from './connection-parameters.js';
export { DEFAULT_CONNECT_TIMEOUT_MS } from './connection.js';
export { QueueStream } from './event-stream.js';
export { connectionError, rejectionAsFull } from './failures.js';
export { checkGroup, checkJoin } from './memberships.js';
export { describePeer, resolveAddresses, resolveHost, unknownHost } from './peer-names.js';
export { privateDataLimits } from './port-space.js';
export { registerUnseen } from './protection-zone.js';
export { MAX_BACKLOG } from './service-point.js';
