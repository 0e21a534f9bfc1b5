/**
 * What the protocol layers share with this one, so that they check arguments and wait as it does.
 * It reaches no provider, and is not an entry point of the package.
 */
export { bytesOf, checkChoice, checkInteger, checkOptions, NO_BYTES, show } from './arguments.js';
export { invalidParameter, invalidState } from './arguments.js';
export { checkWait, handled, Pending, rejection } from './pending.js';
