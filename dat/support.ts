/**
 * What the protocol layers share with this one, so that they check arguments and wait as it does.
 * It reaches no provider, and is not an entry point of the package.
 */
import { engine } from './engine.js';

export { bytesOf, checkChoice, checkInteger, checkOptions, NO_BYTES, show } from './arguments.js';
export { invalidParameter, invalidState } from './arguments.js';
export { checkWait, handled, Pending, rejection } from './pending.js';

/**
 * Stops one subscription to an event stream from keeping the process alive. Call the function
 * that it returns to undo that, and always before unsubscribing.
 */
export function unrefSubscription(): () => void {
  engine.release();
  return () => engine.hold();
}
