/**
 * Makes the one channel between two ranks, when either first needs it.
 *
 *     active side                  passive side
 *          |----- hello ------------->|
 *          |<---- welcome ------------|   the pair uses this channel, or
 *          |<---- crossed ------------|   it uses one in the other direction
 */
import type { InterfaceAdapter } from '../../dat/index.js';
import { MAX_TIMEOUT } from '../../runtime/pending.js';
import { NO_BYTES } from '../../support/arguments.js';
import { MAX_BACKLOG } from '../../support/connection-options.js';
import {
  type Channel,
  type ChannelOptions,
  type ChannelServer,
  connect,
  listen,
} from '../channel/index.js';
import { connectWithRetry } from './connect-retry.js';
import type { Directory } from './directory.js';
import { protocolViolation } from './errors.js';
import { Head, Kind, newHead, VERSION, writeHead } from './format.js';
import type { Peer } from './peer.js';
import { RegistrationCache } from './registration-cache.js';
import { MAX_LENGTH } from './values.js';
import { ChannelWire, type Sink } from './wires.js';

/** What the network needs of its job. */
export interface NetworkOwner {
  readonly rank: number;
  readonly size: number;
  readonly adapter: InterfaceAdapter;
  peerAt(rank: number): Peer;
  fail(rank: number, description: string, cause?: unknown): void;
  unreachable(peer: Peer, error: unknown): void;
  /** The peer's channel has ended. `error` is `undefined` if the peer closed it. */
  disconnected(peer: Peer, error: unknown): void;
}

/** A sink for the first message of a channel, which is a head with no body. */
function handshakeSink(take: (kind: Kind, version: number, rank: number) => void): Sink {
  return {
    place(head, at, length) {
      if (length > 0) throw protocolViolation('it sent a message before its greeting');
      const [version, rank] = [Head.tag, Head.word].map((field) => head.getInt32(at + field, true));
      take(head.getUint8(at + Head.kind), version, rank);
      return NO_BYTES;
    },
    arrived: () => undefined,
  };
}

export class Network {
  private options: ChannelOptions = {};
  private server: ChannelServer | undefined = undefined;
  private readonly channels = new Set<Channel>();
  private readonly registrations = new RegistrationCache();
  private readonly closing = new AbortController();

  constructor(
    private readonly job: NetworkOwner,
    private readonly directory: Directory,
  ) {}

  /** Resolves when every rank of the job can be connected to. */
  async open(): Promise<void> {
    const { adapter, rank, size } = this.job;
    const token = await this.directory.agreeOnSecret();
    this.options = { adapter, token, maxMessageSize: Head.size + MAX_LENGTH };
    const backlog = Math.min(2 * size + 128, MAX_BACKLOG);
    // No time limit: a rank may compute for any length of time between two steps of a handshake.
    this.server = await listen({ ...this.options, backlog, handshakeTimeout: MAX_TIMEOUT });
    // Only pending calls keep a rank alive, so that it finalizes when it runs out of work.
    this.server.unref().channels$.subscribe({
      next: (channel) => this.accept(channel),
      error: (error: unknown) => this.job.fail(rank, `lost its device, ${adapter.name}`, error),
      complete: () => {
        if (this.closing.signal.aborted) return;
        this.job.fail(rank, 'closed its adapter before finalize()');
      },
    });
    await this.directory.publish(this.server);
  }

  connectTo(peer: Peer): void {
    peer.isConnecting = true;
    this.handshake(peer).catch((error: unknown) => {
      if (!peer.isConnected) this.job.unreachable(peer, error);
    });
  }

  /** Closes every channel, allowing `timeout` milliseconds for queued messages to arrive. */
  async close(timeout: number): Promise<void> {
    this.closing.abort();
    this.server?.close();
    this.registrations.clear();
    await Promise.allSettled([...this.channels].map((channel) => channel.close({ timeout })));
  }

  private async handshake(peer: Peer): Promise<void> {
    const { address: host, port } = await this.directory.find(peer.rank);
    if (peer.isConnected) return;
    const { signal } = this.closing;
    const options = { ...this.options, host, port, signal, timeout: Infinity };
    const channel = await connectWithRetry(peer.rank, signal, () => connect(options));
    await new Promise<void>((resolve, reject) => {
      const reply = handshakeSink((kind) => {
        if (kind === Kind.crossed) channel.abort();
        else if (kind === Kind.welcome && !peer.isConnected) adopt(peer);
        else throw protocolViolation(`it answered a greeting with a message of kind ${kind}`);
        resolve();
      });
      const { wire, adopt } = this.attach(channel, reply, reject);
      this.sendHandshake(wire, Kind.hello);
    });
  }

  /**
   * Answers the hello on an incoming channel. When two ranks connect to each other at once, the
   * channel that the lower rank opened is kept.
   */
  private accept(channel: Channel): void {
    const { job } = this;
    const hello = handshakeSink((kind, version, rank) => {
      const isOther = rank >= 0 && rank < job.size && rank !== job.rank;
      if (kind !== Kind.hello || version !== VERSION || !isOther)
        throw protocolViolation('a bad greeting');
      const peer = job.peerAt(rank);
      const isCrossed = peer.isConnected || (peer.isConnecting && job.rank < rank);
      this.sendHandshake(wire, isCrossed ? Kind.crossed : Kind.welcome);
      if (!isCrossed) adopt(peer);
    });
    const { wire, adopt } = this.attach(channel, hello, () => undefined);
  }

  private sendHandshake(wire: ChannelWire, kind: Kind): void {
    wire.send(writeHead(newHead(), kind, this.job.rank, 0, 0, 0, VERSION), NO_BYTES);
  }

  /**
   * Starts reading a new channel into `sink`. Calling `adopt` ends the handshake and hands the
   * channel to a peer. `onEarlyEnd` is called if the channel ends before that.
   */
  private attach(
    channel: Channel,
    sink: Sink,
    onEarlyEnd: (error: unknown) => void,
  ): { wire: ChannelWire; adopt: (peer: Peer) => void } {
    let adopter: Peer | undefined;
    const wire = new ChannelWire(channel, sink, this.registrations, (error) => {
      if (adopter === undefined)
        onEarlyEnd(error ?? protocolViolation('it hung up without a greeting'));
      else this.job.disconnected(adopter, error);
      if (error !== undefined) channel.abort();
    });
    this.channels.add(channel.unref());
    void channel.closed.then(() => this.channels.delete(channel));
    const adopt = (peer: Peer): void => {
      adopter = peer;
      wire.sink = peer.inbound;
      peer.connect(wire);
    };
    return { wire, adopt };
  }
}
