/**
 * Makes the one session between two ranks, when either first needs it.
 *
 *     active side                  passive side
 *          |----- hello ------------->|
 *          |<---- welcome ------------|   the pair uses this session, or
 *          |<---- crossed ------------|   it uses one in the other direction
 */
import type { DatError, InterfaceAdapter } from '../../dat/index.js';
import { type Coroutine, spawn, whenSettled } from '../../runtime/coroutine.js';
import { MAX_TIMEOUT, Pending } from '../../runtime/pending.js';
import { NO_BYTES } from '../../support/arguments.js';
import {
  checkSettings,
  dial,
  Listener,
  type Session,
  type SessionZone,
  type Settings,
} from '../messaging/index.js';
import { backlogFor, connectWithRetry } from './connect-retry.js';
import type { Directory } from './directory.js';
import { protocolViolation } from './errors.js';
import { Head, Kind, Limit, VERSION } from './format.js';
import { probe } from './launch/probe.js';
import type { Peer } from './peer.js';
import { MAX_LENGTH } from './values.js';
import { SessionWire, type Sink } from './wires.js';

/** What the network needs of its job. */
export interface NetworkOwner {
  readonly rank: number;
  readonly size: number;
  readonly adapter: InterfaceAdapter;
  readonly typeOfService: number | undefined;
  acquireZone(): SessionZone;
  peerAt(rank: number): Peer;
  fail(rank: number, description: string, cause?: unknown): void;
  unreachable(peer: Peer, error: unknown): void;
  /** The peer's session has ended. `error` is `undefined` if the peer closed it. */
  disconnected(peer: Peer, error: unknown): void;
}

/** A sink for the first message of a session, which is a head with no body. */
function handshakeSink(take: (kind: Kind, version: number, rank: number) => void): Sink {
  const refuse = (): never => {
    throw protocolViolation('it sent a message before its greeting');
  };
  return {
    onMessage({ words }, at, length) {
      const head = at >> 2;
      if (length > 0) refuse();
      take(words[head + Head.code], words[head + Head.tag], words[head + Head.word]);
    },
    placeBody: refuse,
    isNewestBodyPrivate: refuse,
    bodyArrived: refuse,
  };
}

export class Network {
  private settings!: Settings;
  private listener: Listener | undefined = undefined;
  private readonly wires = new Set<SessionWire>();
  private zone: SessionZone | undefined = undefined;
  private readonly closing = new AbortController();

  constructor(
    private readonly job: NetworkOwner,
    private readonly directory: Directory,
  ) {}

  /** Resolves when every rank of the job can be connected to. */
  async open(): Promise<void> {
    const { adapter, rank, size, typeOfService } = this.job;
    const token = this.directory.secret;
    const limits = { window: Limit.credit, maxMessageSize: Head.size + MAX_LENGTH };
    this.settings = {
      ...checkSettings({ adapter, token, typeOfService, ...limits }),
      chargesEveryMessage: false,
      // A long message has been matched before its body is sent, so the peer reads it at once.
      maxCopiedSend: 0,
      subject: 'the connection',
    };
    this.zone = this.job.acquireZone();
    this.listener = new Listener(this.settings, {
      zone: this.zone,
      backlog: backlogFor(size),
      // No time limit: a rank may compute for any length of time between two steps of a handshake.
      handshakeTimeout: MAX_TIMEOUT,
      isFull: () => false,
      onSession: (session) => this.accept(session),
      onClosed: (isDeviceLost) => {
        const lost = `lost its device, ${adapter.name}`;
        this.job.fail(rank, isDeviceLost ? lost : 'closed its adapter before finalize()');
      },
    });
    // Only pending calls keep a rank alive, so that it finalizes when it runs out of work.
    await this.directory.publish(this.listener.servicePoint.unref());
    await this.directory.checkRoutes((to) =>
      probe(this.settings, this.zone, to, this.directory.addressOf(to), this.closing.signal),
    );
  }

  connectTo(peer: Peer): void {
    peer.isConnecting = true;
    spawn(this.handshake(peer)).promise.catch((error: unknown) => {
      if (!peer.isConnected) this.job.unreachable(peer, error);
    });
  }

  /** Closes every session, allowing `timeout` milliseconds for queued messages to arrive. */
  async close(timeout: number): Promise<void> {
    this.closing.abort();
    this.listener?.close();
    this.zone?.release();
    this.zone = undefined;
    await Promise.all([...this.wires].map((wire) => wire.close(timeout)));
  }

  private *handshake(peer: Peer): Coroutine<void> {
    const { address: host, port } = this.directory.addressOf(peer.rank);
    const { signal } = this.closing;
    const options = { host, port, signal, timeout: Infinity };
    const answered = new Pending<void>(false);
    const greet = (session: Session): void => {
      const reply = handshakeSink((kind) => {
        if (kind === Kind.welcome && !peer.isConnected) {
          adopt(peer);
          answered.resolve();
        } else if (kind === Kind.crossed) {
          // Until the other session has come, only this one would show that the peer has died.
          whenSettled(peer.connection, () => {
            answered.resolve();
            session.fail('the pair uses another session');
          });
        } else throw protocolViolation(`it answered a greeting with a message of kind ${kind}`);
      });
      const { wire, adopt } = this.attach(session, reply, (error) =>
        answered.reject(error as DatError),
      );
      this.sendHandshake(wire, Kind.hello);
    };
    yield* connectWithRetry(peer.rank, signal, () =>
      dial(this.settings, options, greet, this.zone),
    );
    yield answered;
  }

  /**
   * Answers the hello on an incoming session. When two ranks connect to each other at once, the
   * session that the lower rank opened is kept.
   */
  private accept(session: Session): void {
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
    const { wire, adopt } = this.attach(session, hello, () => undefined);
  }

  private sendHandshake(wire: SessionWire, kind: Kind): void {
    wire.send(kind, 0, VERSION, this.job.rank, NO_BYTES);
  }

  /**
   * Starts reading a new session into `sink`. Calling `adopt` ends the handshake and hands the
   * session to a peer. `onEarlyEnd` is called if the session ends before that.
   */
  private attach(
    session: Session,
    sink: Sink,
    onEarlyEnd: (error: unknown) => void,
  ): { wire: SessionWire; adopt: (peer: Peer) => void } {
    let adopter: Peer | undefined;
    const wire = new SessionWire(session, sink, (error) => {
      if (adopter === undefined)
        onEarlyEnd(error ?? protocolViolation('it hung up without a greeting'));
      else this.job.disconnected(adopter, error);
    });
    session.loopRef.unref();
    this.wires.add(wire);
    void session.finished.promise.then(() => this.wires.delete(wire));
    const adopt = (peer: Peer): void => {
      adopter = peer;
      wire.sink = peer.inbound;
      peer.connect(wire);
    };
    return { wire, adopt };
  }
}
