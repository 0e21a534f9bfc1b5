import { timingSafeEqual } from 'node:crypto';
import { type CompletionEvent, DatError, type Endpoint } from '../../dat/index.js';
import { peerError, WatchedPromise } from '../../runtime/peer-errors.js';
import { handled, Pending } from '../../runtime/pending.js';
import { nextMicrotask } from '../../runtime/timers.js';
import { Credit } from './credit.js';
import { Fetcher, READ, Transfer } from './fetcher.js';
import type { Greeting } from './greeting.js';
import type { EndpointEvent, EndpointOwner, Hub } from './hub.js';
import { Inbox } from './inbox.js';
import { KeepAlive, PROBE } from './keep-alive.js';
import { Memory } from './memory.js';
import { Outbox, type OutboxOwner } from './outbox.js';
import { PacketReader, type Slot } from './packet-reader.js';
import { MAX_READS, MAX_REQUESTS, PacketWriter } from './packet-writer.js';
import { Placement } from './reader.js';
import { ended } from './receives.js';
import { Run } from './run.js';
import type { Settings } from './settings.js';
import {
  type FrameSink,
  Kind,
  LEAD_SIZE,
  MAX_SMALL,
  MESSAGE_OVERHEAD,
  overLimit,
  PACKET_SLOTS,
  parsePacket,
  PROOF_SIZE,
  violation,
} from './wire.js';

/** How long our last packet may take to leave, once all messages have arrived. */
const FAREWELL_MS = 10_000;

/** One connection: it passes each frame to the part that it is for, and ends them all together. */
export class Session implements EndpointOwner, FrameSink, OutboxOwner {
  readonly memory: Memory;
  readonly endpoint: Endpoint;
  readonly packets: PacketWriter;
  readonly outbox: Outbox;
  readonly inbox: Inbox;
  /** Resolves when it is over, with what broke it if anything did. */
  readonly over = new Pending<DatError | undefined>(false);
  error: DatError | undefined = undefined;
  isOver = false;
  /** The application's view of `over`. */
  readonly closed: WatchedPromise<'disconnected' | 'broken'>;
  private hasResolvedClosed = false;

  private readonly receives: PacketReader;
  private readonly fetcher: Fetcher;
  private readonly keepAlive: KeepAlive;
  /** On the server, until the client's first frame has come. */
  private awaited: { readonly hello: Uint8Array; readonly onHello: () => void } | undefined;
  /** How far the peer has got: no more messages, then wanting to close, then answered. */
  private peer: 'open' | 'ended' | 'closing' | 'answered' = 'open';
  private closing = false;
  /** Whether the peer has answered our close. */
  private confirmed = false;
  /** The packet that is being read, and its runs. */
  private slot!: Slot;
  private packetEnd = 0;
  private readonly runs: Run[] = [];

  constructor(
    private readonly hub: Hub,
    private readonly settings: Settings,
  ) {
    const { dispatcher } = hub;
    const memory = (this.memory = new Memory(hub));
    const fail = (error: unknown): void => this.fail(error);
    let endpoint;
    try {
      endpoint = this.endpoint = memory.zone.createEndpoint({
        ...{ requests: dispatcher, receives: dispatcher, connection: dispatcher },
        ...{ maxRequests: MAX_REQUESTS, maxReceives: PACKET_SLOTS, maxSegments: 1 },
        maxReadsOut: Math.min(MAX_READS, hub.adapter.attributes.maxReadsOut),
      });
      this.receives = new PacketReader(endpoint, memory);
      this.packets = new PacketWriter(endpoint, memory, this.receives);
    } catch (error) {
      endpoint?.close();
      memory.close();
      throw error;
    }
    const { window } = settings;
    this.awaited = undefined;
    this.outbox = new Outbox(this.packets, memory, settings, this);
    this.fetcher = new Fetcher(endpoint, this.packets, memory, window);
    const credit = new Credit(this.packets, window);
    this.inbox = new Inbox(credit, this.fetcher, new Placement(this.breakWith), window, fail);
    this.keepAlive = new KeepAlive(endpoint, settings.keepAlive, fail);
    this.closed = WatchedPromise.create((resolve) => {
      void this.over.promise.then((error) => {
        nextMicrotask(() => (this.hasResolvedClosed = true));
        resolve(error === undefined ? 'disconnected' : 'broken');
      });
    });
    endpoint.context = this;
    hub.listen();
  }

  get isClosing(): boolean {
    return this.closing;
  }

  /**
   * A close takes turns of the event loop, which a loop of failing sends never gives. So it counts
   * as over from the first send that it fails.
   */
  get isOpen(): boolean {
    if (this.isOver) return false;
    const isEnding = this.closing || this.peer === 'closing' || this.peer === 'answered';
    return !(isEnding && this.outbox.hasRefusedSend);
  }

  get isClosedObserved(): boolean {
    return this.hasResolvedClosed && this.closed.isObserved;
  }

  /** The client speaks first, since on iWARP the server cannot. */
  openAsClient(peer: Greeting, hello: Uint8Array): void {
    this.packets.block.bytes.set(hello, this.packets.add(Kind.hello, PROOF_SIZE));
    this.packets.post();
    this.open(peer);
  }

  openAsServer(peer: Greeting, hello: Uint8Array, onOpen: () => void): void {
    const onHello = (): void => {
      this.open(peer);
      onOpen();
    };
    this.awaited = { hello, onHello };
  }

  /** Stops receiving, and asks the peer to disconnect once it has all that we sent. */
  close(): void {
    if (this.closing) return;
    this.closing = this.outbox.isRefusalKnown = true;
    this.inbox.stop(undefined);
    if (!this.isOver) {
      this.inbox.credit.waive();
      this.outbox.refusal = peerError(ended('The channel has been closed, so it sends no more'));
      if (this.peer === 'open' || this.peer === 'ended')
        this.outbox.mark(Kind.close, Pending.watched());
      this.proceed();
    }
    this.inbox.pump();
  }

  fail(cause: unknown): void {
    const detail = cause instanceof Error ? cause.message : String(cause);
    const isOwn = cause instanceof DatError && cause.reason === 'broken';
    this.finish(isOwn ? cause : broken(detail, cause));
  }

  readonly breakWith = (error: DatError): void => this.finish(error);

  /** Ends at once. With no error, both sides have agreed to. */
  finish(error: DatError | undefined): void {
    if (this.isOver) return;
    this.isOver = true;
    this.error = error && peerError(error);
    this.endpoint.context = undefined;
    this.endpoint.close();
    this.keepAlive.stop();
    this.outbox.close(error ?? this.outbox.refusal ?? ended('The channel has closed'));
    this.fetcher.close();
    this.inbox.credit.close();
    this.inbox.end(error, true);
    this.inbox.releaseAbandoned();
    this.hub.unlisten();
    this.memory.close();
    this.over.resolve(error);
    nextMicrotask(() => this.inbox.pump());
  }

  handle(event: EndpointEvent): void {
    try {
      if (event.type === 'completion') {
        // The event that ends the connection follows a failure, and says more.
        if (event.status === 'success') this.completed(event);
      } else if (event.type !== 'established') {
        const agreed = this.peer === 'answered';
        this.finish(agreed ? undefined : (event.error ?? broken(this.whyEnded())));
      }
    } catch (error) {
      this.fail(error);
    }
  }

  returned(slots: number, pieces: number): void {
    this.packets.returned(slots);
    if (pieces > 0) this.outbox.taken(pieces);
  }

  messages(at: number, end: number, cost: number, lastCost: number): void {
    this.admit(cost, lastCost);
    const { block } = this.receives;
    // A reader may end the session, so it hears nothing while frames are left to parse.
    const rest = end === this.packetEnd ? this.inbox.bypass(block.view, at, end) : at;
    if (rest >= end) return;
    const run = new Run(block, rest, end, this.slot);
    this.slot.holders++;
    this.runs.push(run);
    this.inbox.add(run);
  }

  control(kind: number, body: number): void {
    const { bytes, view } = this.receives.block;
    if (this.awaited !== undefined || kind === Kind.hello) this.greeted(kind, body);
    else if (kind === Kind.piece) this.fetcher.addPiece(bytes, body);
    else if (kind === Kind.credit) this.outbox.credited(view.getUint32(body, true));
    else if (kind === Kind.large) this.announced(view.getUint32(body, true), body + 4);
    else if (kind === Kind.closed) {
      if (!this.closing) throw violation('an answer to a close that was not asked for');
      this.peer = 'answered';
      this.confirmed = true;
    } else this.peerEnded(kind === Kind.close);
  }

  private open(peer: Greeting): void {
    this.outbox.open(peer);
    this.keepAlive.start(peer);
  }

  private whyEnded(): string {
    return this.endpoint.isOpen ? 'the peer went away without closing' : 'its adapter was closed';
  }

  private completed({ operation, cookie, length }: CompletionEvent): void {
    if (operation === 'receive') this.read(cookie as Slot, length);
    else if (cookie === READ.cookie) {
      this.fetcher.completed();
      // The sender has its memory back before any handler runs.
      this.packets.report();
      this.inbox.pump();
    } else if (cookie === PROBE.cookie) this.keepAlive.answered();
    this.keepAlive.heard = true;
    this.advance();
  }

  private read(slot: Slot, length: number): void {
    const { receives, inbox, runs } = this;
    const start = slot.segment.offset;
    receives.open((this.slot = slot));
    inbox.mayLend = receives.mayLend;
    this.packetEnd = start + length;
    parsePacket(receives.block.view, start, this.packetEnd, this.settings.maxMessageSize, this);
    inbox.pump();
    while (runs.length > 0) inbox.settle(runs.pop() as Run);
    slot.release();
  }

  proceed(): void {
    try {
      this.advance();
    } catch (error) {
      this.fail(error);
    }
  }

  private advance(): void {
    if (this.isOver) return;
    if (this.confirmed) {
      this.finish(undefined);
      return;
    }
    this.fetcher.pump();
    this.outbox.pump();
    if (this.awaited === undefined) this.packets.report();
    if (this.peer === 'closing' && this.fetcher.isDone) this.answerClose();
  }

  private admit(cost: number, lastCost: number): void {
    if (this.awaited !== undefined) throw violation('a message before its hello');
    if (this.peer !== 'open') throw violation('a message after its last');
    if (this.fetcher.announced !== undefined) throw violation('a message inside another');
    this.inbox.credit.charge(cost, lastCost);
    this.packets.heardMessage();
  }

  private announced(length: number, lead: number): void {
    const { maxMessageSize } = this.settings;
    if (length > maxMessageSize) throw overLimit(length, maxMessageSize);
    if (length <= MAX_SMALL) throw violation('a small message as a large one');
    this.admit(length + MESSAGE_OVERHEAD, length + MESSAGE_OVERHEAD);
    const transfer = new Transfer(length, this.receives.block.bytes.slice(lead, lead + LEAD_SIZE));
    this.inbox.add((this.fetcher.announced = transfer));
  }

  private greeted(kind: number, body: number): void {
    const { awaited } = this;
    const proof = this.receives.block.bytes.subarray(body, body + PROOF_SIZE);
    if (awaited === undefined || kind !== Kind.hello || !timingSafeEqual(proof, awaited.hello)) {
      throw violation('a wrong hello');
    }
    this.awaited = undefined;
    awaited.onHello();
  }

  private peerEnded(closes: boolean): void {
    const inOrder = this.peer === 'open' || (closes && this.peer === 'ended');
    if (!inOrder || this.fetcher.announced !== undefined) throw violation('an end out of turn');
    this.peer = closes ? 'closing' : 'ended';
    this.inbox.end(undefined, false);
    if (closes) this.outbox.refuse(ended('The peer has closed the channel'));
  }

  private answerClose(): void {
    if (this.outbox.undecided > 0 || this.packets.add(Kind.closed, 0) === -1) return;
    this.packets.post();
    this.peer = 'answered';
    void handled(this.endpoint.disconnect({ timeout: FAREWELL_MS }));
  }
}

function broken(detail: string, cause?: unknown): DatError {
  const details = { reason: 'broken', cause } as const;
  return new DatError('DAT_CONNECTION_EVENT_BROKEN', `The channel broke: ${detail}`, details);
}
