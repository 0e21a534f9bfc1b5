import { Observable } from 'rxjs';
import { DatError, type WaitOptions } from '../../dat/index.js';
import { handled, WAIT_OPTIONS } from '../../runtime/pending.js';
import { handlingPeerErrors } from '../../runtime/streams.js';
import { readOptions } from '../../support/arguments.js';
import { Channel } from './channel.js';
import {
  decodeGreeting,
  decodeReject,
  describeReject,
  encodeGreeting,
  helloProof,
  type RejectReason,
} from './private-data.js';
import { Session } from './session.js';
import { CHANNEL_OPTIONS, type ChannelOptions, checkSettings } from './settings.js';
import { SharedDispatcher } from './shared-dispatcher.js';

export interface ConnectOptions extends ChannelOptions, WaitOptions {
  /** An IP address or a name; this host by default. */
  readonly host?: string;
  readonly port: number;
}

const CONNECT_OPTIONS = [...CHANNEL_OPTIONS, 'host', 'port', ...WAIT_OPTIONS] as const;
/** How long sent messages have to arrive after an unsubscribe from `connect$`. */
const CLOSE_TIMEOUT_MS = 10_000;

/**
 * Opens a channel to a server, like `net.connect`, `rdma_connect` or `dat_ep_connect`. The timeout
 * is 30 seconds unless one is given.
 */
export async function connect(options: ConnectOptions): Promise<Channel> {
  options = readOptions('connect', options, CONNECT_OPTIONS);
  const { host, port, timeout, signal } = options;
  const settings = checkSettings(options);
  const shared = SharedDispatcher.acquire(settings);
  let session;
  try {
    session = new Session(shared, settings);
    const privateData = encodeGreeting(settings, shared.adapter);
    const { keepAlive, token } = settings;
    const parameters = { host, port, timeout, signal, privateData, keepAlive };
    const answer = await session.endpoint.connect(parameters);
    const peer = decodeGreeting(answer.privateData, token, privateData);
    if (typeof peer === 'string') throw rejectedError(peer, answer.privateData);
    if (session.isFinished) throw session.error ?? rejectedError('protocol', answer.privateData);
    session.openAsClient(peer, helloProof(token, privateData, peer.bytes));
    return new Channel(session);
  } catch (error) {
    session?.fail(error);
    const data = error instanceof DatError ? error.privateData : undefined;
    const reason = data && decodeReject(data);
    throw data && reason ? rejectedError(reason, data, error) : error;
  } finally {
    shared.release();
  }
}

function rejectedError(reason: RejectReason, data: Uint8Array, cause?: unknown): DatError {
  const message = `The channel could not be opened: ${describeReject(reason, data)}`;
  const details = { reason: 'peer-rejected', cause } as const;
  return new DatError('DAT_CONNECTION_EVENT_PEER_REJECTED', message, details);
}

/**
 * Connects on each subscription, emits the channel, and closes it on unsubscribing. The observable
 * completes when the channel closes and fails when it breaks, so `repeat` and `retry` reconnect.
 */
export function connect$(options: Omit<ConnectOptions, 'signal'>): Observable<Channel> {
  const known = CONNECT_OPTIONS.filter((name) => name !== 'signal');
  options = readOptions('connect$', options, known);
  return new Observable<Channel>((subscriber) => {
    const attempt = new AbortController();
    subscriber.add(() => attempt.abort());
    connect({ ...options, signal: attempt.signal }).then(
      async (channel) => {
        const { session } = channel;
        let isOpen = true;
        subscriber.add(() => isOpen && void handled(channel.close({ timeout: CLOSE_TIMEOUT_MS })));
        subscriber.next(channel);
        await session.finished.promise;
        isOpen = false;
        // Wait for the channel's consumer: ending this stream could unsubscribe it before it had
        // seen the last messages.
        await new Promise<void>((resolve) => session.inbox.whenDetached(resolve));
        session.outbox.markSendErrorReported();
        if (channel.error === undefined) subscriber.complete();
        else subscriber.error(channel.error);
      },
      (error: unknown) => subscriber.error(error),
    );
  }).pipe(handlingPeerErrors);
}
