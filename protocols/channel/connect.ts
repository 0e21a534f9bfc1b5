import { Observable } from 'rxjs';
import type { WaitOptions } from '../../dat/index.js';
import { spawn } from '../../runtime/coroutine.js';
import { handled, WAIT_OPTIONS } from '../../runtime/pending.js';
import { handlingPeerErrors } from '../../runtime/streams.js';
import { readOptions } from '../../support/arguments.js';
import { CHANNEL_OPTIONS, type ChannelOptions, checkSettings, dial } from '../messaging/index.js';
import { Channel } from './channel.js';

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
  return spawn(dial(checkSettings(options), options, (session) => new Channel(session))).promise;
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
        await new Promise<void>((resolve) => channel.inbox.whenDetached(resolve));
        session.sendQueue.markSendErrorReported();
        if (channel.error === undefined) subscriber.complete();
        else subscriber.error(channel.error);
      },
      (error: unknown) => subscriber.error(error),
    );
  }).pipe(handlingPeerErrors);
}
