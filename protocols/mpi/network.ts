/** Makes the one connection between two ranks, when either first needs it. */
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
import type { Directory } from './directory.js';
import { violation } from './errors.js';
import { Head, Kind, newHead, VERSION, writeHead } from './format.js';
import { persist } from './patience.js';
import type { Peer } from './peer.js';
import { Registrations } from './registrations.js';
import { MAX_LENGTH } from './values.js';
import { ChannelWire, type Sink } from './wires.js';

/** What a network connects. */
export interface Ranks {
  readonly rank: number;
  readonly size: number;
  readonly adapter: InterfaceAdapter;
  peerAt(rank: number): Peer;
  /** Ends the job. `account` completes "rank 2 …". */
  fail(rank: number, account: string, cause: unknown): void;
  unreachable(peer: Peer, error: unknown): void;
  /** The connection has ended. With no error, the peer closed it. */
  disconnected(peer: Peer, error: unknown): void;
}

/** Takes the first message of a channel, which has no body. */
function opening(take: (kind: Kind, version: number, rank: number) => void): Sink {
  return {
    place(head, at, length) {
      if (length > 0) throw violation('it sent a message before its greeting');
      const [version, rank] = [Head.tag, Head.word].map((field) => head.getInt32(at + field, true));
      take(head.getUint8(at + Head.kind), version, rank);
      return NO_BYTES;
    },
    landed: () => undefined,
  };
}

export class Network {
  private options: ChannelOptions = {};
  private server: ChannelServer | undefined = undefined;
  private readonly channels = new Set<Channel>();
  private readonly registrations = new Registrations();
  private readonly closing = new AbortController();

  constructor(
    private readonly ranks: Ranks,
    private readonly directory: Directory,
  ) {}

  /** Resolves when every rank of the job can be connected to. */
  async open(): Promise<void> {
    const { adapter, rank, size } = this.ranks;
    const token = await this.directory.agreeOnSecret();
    this.options = { adapter, token, maxMessageSize: Head.size + MAX_LENGTH };
    const backlog = Math.min(2 * size + 128, MAX_BACKLOG);
    // A rank may compute for as long as it likes between two steps of a handshake.
    this.server = await listen({ ...this.options, backlog, handshakeTimeout: MAX_TIMEOUT });
    this.server.channels$.subscribe({
      next: (channel) => this.answer(channel),
      error: (error: unknown) => this.ranks.fail(rank, `lost its device, ${adapter.name}`, error),
    });
    await this.directory.publish(this.server);
  }

  dial(peer: Peer): void {
    peer.isDialled = true;
    this.call(peer).catch((error: unknown) => {
      if (!peer.isConnected) this.ranks.unreachable(peer, error);
    });
  }

  /** Gives what has been sent `timeout` milliseconds to arrive. */
  async close(timeout: number): Promise<void> {
    this.closing.abort();
    this.server?.close();
    this.registrations.clear();
    await Promise.allSettled([...this.channels].map((channel) => channel.close({ timeout })));
  }

  private async call(peer: Peer): Promise<void> {
    const { address: host, port } = await this.directory.find(peer.rank);
    if (peer.isConnected) return;
    const { signal } = this.closing;
    const options = { ...this.options, host, port, signal, timeout: Infinity };
    const channel = await persist(peer.rank, signal, () => connect(options));
    await new Promise<void>((resolve, reject) => {
      const answer = opening((kind) => {
        if (kind === Kind.crossed) channel.abort();
        else if (kind === Kind.welcome && !peer.isConnected) adopt(peer);
        else throw violation(`it answered a greeting with a message of kind ${kind}`);
        resolve();
      });
      const { wire, adopt } = this.attach(channel, answer, reject);
      this.greet(wire, Kind.hello);
    });
  }

  /** When two ranks call each other at once, the call of the lower one is kept. */
  private answer(channel: Channel): void {
    const { ranks } = this;
    const hello = opening((kind, version, rank) => {
      const isOther = rank >= 0 && rank < ranks.size && rank !== ranks.rank;
      if (kind !== Kind.hello || version !== VERSION || !isOther) throw violation('a bad greeting');
      const peer = ranks.peerAt(rank);
      const isCrossed = peer.isConnected || (peer.isDialled && ranks.rank < rank);
      this.greet(wire, isCrossed ? Kind.crossed : Kind.welcome);
      if (!isCrossed) adopt(peer);
    });
    const { wire, adopt } = this.attach(channel, hello, () => undefined);
  }

  private greet(wire: ChannelWire, kind: Kind): void {
    wire.send(writeHead(newHead(), kind, this.ranks.rank, 0, 0, 0, VERSION), NO_BYTES);
  }

  /** `onEarlyEnd` is for a channel that ends before it has been adopted as a peer's. */
  private attach(
    channel: Channel,
    sink: Sink,
    onEarlyEnd: (error: unknown) => void,
  ): { wire: ChannelWire; adopt: (peer: Peer) => void } {
    let owner: Peer | undefined;
    const wire = new ChannelWire(channel, sink, this.registrations, (error) => {
      if (owner === undefined) onEarlyEnd(error ?? violation('it hung up without a greeting'));
      else this.ranks.disconnected(owner, error);
      if (error !== undefined) channel.abort();
    });
    this.channels.add(channel);
    void channel.closed.then(() => this.channels.delete(channel));
    const adopt = (peer: Peer): void => {
      owner = peer;
      wire.sink = peer.inbound;
      peer.connect(wire);
    };
    return { wire, adopt };
  }
}
