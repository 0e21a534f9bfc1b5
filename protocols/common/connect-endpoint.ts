import type { ConnectOptions, Endpoint, EstablishedEvent } from '../../dat/index.js';
import { awaitPromise, type Coroutine } from '../../runtime/coroutine.js';

/** `endpoint.connect`, for a coroutine: with an IP address, `progress()` alone completes it. */
export function* connectEndpoint(
  endpoint: Endpoint,
  options: ConnectOptions,
): Coroutine<EstablishedEvent> {
  const promise = endpoint.connect(options);
  const { attempt } = endpoint.connection;
  // There is no attempt if the call was refused.
  if (attempt?.promise !== promise) return yield* awaitPromise(promise);
  yield attempt;
  return attempt.result as EstablishedEvent;
}
