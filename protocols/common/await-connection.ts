import type { Endpoint, EstablishedEvent } from '../../dat/index.js';
import { awaitPromise, type Coroutine } from '../../runtime/coroutine.js';

/**
 * Waits in a coroutine for the promise that an endpoint's `connect`, or an `accept` on it, has just
 * returned. Unless a host name must be resolved, `progress()` alone completes it.
 */
export function* awaitConnection(
  endpoint: Endpoint,
  promise: Promise<EstablishedEvent>,
): Coroutine<EstablishedEvent> {
  const { attempt } = endpoint.connection;
  // There is no attempt if the call was refused.
  if (attempt?.promise !== promise) return yield* awaitPromise(promise);
  yield attempt;
  return attempt.result as EstablishedEvent;
}
