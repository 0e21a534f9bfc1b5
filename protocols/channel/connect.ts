import { Observable } from 'rxjs';
import { DatError, type WaitOptions } from '../../dat/index.js';
import { handled } from '../../runtime/pending.js';
import { absorbingPeerErrors } from '../../runtime/streams.js';
import { readOptions } from '../../support/arguments.js';
import { Channel } from './channel.js';
import { explain, greet, hello, readGreeting, readRefusal, type Refusal } from './greeting.js';
import { Hub } from './hub.js';
import { Session } from './session.js';
import { CHANNEL_OPTIONS, type ChannelOptions, settingsOf } from './settings.js';

export interface ConnectOptions extends ChannelOptions, WaitOptions {
  /** An IP address or a name; this host by default. */
  readonly host?: string;
  readonly port: number;
}

const KNOWN = [...CHANNEL_OPTIONS, 'host', 'port', 'timeout', 'signal'] as const;
/** How long an unsubscribe gives the messages that were sent to arrive. */
const DRAIN_MS = 10_000;

/** Opens a channel to a server. The timeout is 30 seconds unless one is given. */
export async function connect(options: ConnectOptions): Promise<Channel> {
  options = readOptions('connect', options, KNOWN);
  const { host, port, timeout, signal } = options;
  const settings = settingsOf(options);
  const hub = Hub.acquire(settings);
  let session;
  try {
    session = new Session(hub, settings);
    const privateData = greet(settings, hub.adapter);
    const parameters = { timeout, signal, privateData, keepAlive: settings.keepAlive };
    const answer = await session.endpoint.connect({ host, port, ...parameters });
    const peer = readGreeting(answer.privateData, settings.token, privateData);
    if (typeof peer === 'string') throw refused(peer, answer.privateData);
    if (session.isOver) throw session.error ?? refused('stranger', answer.privateData);
    session.openAsClient(peer, hello(settings.token, privateData, peer.bytes));
    return new Channel(session);
  } catch (error) {
    session?.fail(error);
    const data = error instanceof DatError ? error.privateData : undefined;
    const refusal = data && readRefusal(data);
    throw data && refusal ? refused(refusal, data, error) : error;
  } finally {
    hub.release();
  }
}

function refused(refusal: Refusal, data: Uint8Array, cause?: unknown): DatError {
  const message = `The channel could not be opened: ${explain(refusal, data)}`;
  const details = { reason: 'peer-rejected', cause } as const;
  return new DatError('DAT_CONNECTION_EVENT_PEER_REJECTED', message, details);
}

/**
 * Connects on each subscription, emits the channel, and closes it on unsubscribing. It completes
 * when the channel closes and fails when it breaks, so `repeat` and `retry` reconnect.
 */
export function connect$(options: Omit<ConnectOptions, 'signal'>): Observable<Channel> {
  options = readOptions(
    'connect$',
    options,
    KNOWN.filter((name) => name !== 'signal'),
  );
  return new Observable<Channel>((subscriber) => {
    const attempt = new AbortController();
    subscriber.add(() => attempt.abort());
    connect({ ...options, signal: attempt.signal }).then(
      async (channel) => {
        let isOpen = true;
        subscriber.add(() => isOpen && void handled(channel.close({ timeout: DRAIN_MS })));
        subscriber.next(channel);
        await channel.session.over.promise;
        isOpen = false;
        // An error would cut off a consumer that has yet to see the last messages.
        await channel.consumed();
        channel.session.outbox.isRefusalKnown = true;
        if (channel.error === undefined) subscriber.complete();
        else subscriber.error(channel.error);
      },
      (error: unknown) => subscriber.error(error),
    );
  }).pipe(absorbingPeerErrors);
}
