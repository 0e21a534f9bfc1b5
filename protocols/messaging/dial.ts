/** The client's side of the handshake: see the diagram in private-data.ts. */
import { DatError, type WaitOptions } from '../../dat/index.js';
import type { Coroutine } from '../../runtime/coroutine.js';
import { awaitConnection } from '../common/await-connection.js';
import { brokenError } from './errors.js';
import {
  decodeGreeting,
  decodeReject,
  describeReject,
  encodeGreeting,
  helloProof,
  type RejectReason,
} from './private-data.js';
import { SessionEndpoint } from './session-endpoint.js';
import type { SessionZone } from './session-zone.js';
import { Session } from './session.js';
import type { Settings } from './settings.js';
import { SharedDispatcher } from './shared-dispatcher.js';

export interface DialOptions extends WaitOptions {
  readonly host?: string;
  readonly port: number;
}

/**
 * Opens a session, in `zone` or else in one of its own. `adopt` must set its handler, and is called
 * before any message can arrive.
 */
export function* dial<T>(
  settings: Settings,
  { host, port, timeout, signal }: DialOptions,
  adopt: (session: Session) => T,
  zone?: SessionZone,
): Coroutine<T> {
  const shared = SharedDispatcher.acquire(settings);
  let resources, session;
  try {
    resources = new SessionEndpoint(shared, zone);
    const { endpoint } = resources;
    const privateData = encodeGreeting(settings, shared.adapter, true, resources.buffers);
    const { keepAlive, token, typeOfService } = settings;
    const parameters = { privateData, keepAlive, typeOfService };
    const connected = endpoint.connect({ host, port, timeout, signal, ...parameters });
    const answer = yield* awaitConnection(endpoint, connected);
    const peer = decodeGreeting(answer.privateData, token, privateData);
    if (typeof peer === 'string') throw rejectedError(settings, peer, answer.privateData);
    if (endpoint.state !== 'connected')
      throw brokenError(settings, 'the peer went away without closing');
    session = new Session(resources, settings, peer, peer.usesRing);
    session.openAsClient(peer, helloProof(token, privateData, peer.bytes));
    return adopt(session);
  } catch (error) {
    if (session === undefined) resources?.close();
    else session.fail(error);
    const data = error instanceof DatError ? error.privateData : undefined;
    const reason = data && decodeReject(data);
    throw data && reason ? rejectedError(settings, reason, data, error) : error;
  } finally {
    shared.release();
  }
}

function rejectedError(
  { subject }: Settings,
  reason: RejectReason,
  data: Uint8Array,
  cause?: unknown,
): DatError {
  const message = `${subject} could not be opened: ${describeReject(reason, data)}`;
  const details = { reason: 'peer-rejected', cause } as const;
  return new DatError('DAT_CONNECTION_EVENT_PEER_REJECTED', message, details);
}
