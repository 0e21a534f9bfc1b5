/** One end of a run: its endpoint, its memory, and the ways of taking its completions. */
import { setImmediate } from 'node:timers/promises';
import { lastValueFrom, takeWhile, tap } from 'rxjs';
import type {
  CompletionEvent,
  Endpoint,
  EventDispatcher,
  InterfaceAdapter,
  LocalMemoryRegion,
  RemoteSegment,
  Segment,
} from '../../dat/index.js';
import { CommandError } from '../terminal.js';
import type { Plan } from './plan.js';

export const SUPPRESS = { suppress: true } as const;

const PAGE = 4096;
const NOTE_SIZE = 4;
/** A polling loop visits the event loop this seldom, which is enough to notice a dead peer. */
const POLLS_PER_YIELD = 50_000;

export interface Areas<Range> {
  /** Where messages arrive. Like perftest and UCX, we use one buffer for all of them. */
  readonly inbox: Range;
  readonly outbox: Range;
  /** The server's count of messages. */
  readonly tally: Range;
  /** Set by a client that has finished, since a killed one also closes its connection. */
  readonly farewell: Range;
}

const stride = (size: number): number => Math.ceil(size / PAGE) * PAGE;

function divide<Range>(
  whole: { slice(offset: number, length: number): Range },
  size: number,
): Areas<Range> {
  return {
    inbox: whole.slice(0, size),
    outbox: whole.slice(stride(size), size),
    tally: whole.slice(2 * stride(size), NOTE_SIZE),
    farewell: whole.slice(2 * stride(size) + NOTE_SIZE, NOTE_SIZE),
  };
}

/** The poll and stream styles run the same code, and differ only in who calls `react`. */
export interface Reactor {
  readonly done: boolean;
  react(event: CompletionEvent): void;
  /** Called after each poll, to watch memory. */
  look?(): void;
}

export class Lane {
  readonly endpoint: Endpoint;
  readonly region: LocalMemoryRegion;
  readonly mine: Areas<Segment>;
  readonly nothing: Segment;
  private readonly completions: EventDispatcher<CompletionEvent>;
  private reactor: Reactor | undefined = undefined;

  /** `depth` is how many operations the test keeps in flight. */
  constructor(
    adapter: InterfaceAdapter,
    readonly plan: Plan,
    readonly depth: number,
  ) {
    const { maxMessageSize } = adapter.attributes;
    if (plan.size > maxMessageSize) {
      throw new CommandError(`${adapter.name} carries at most ${maxMessageSize} bytes at a time`);
    }
    const zone = adapter.createProtectionZone();
    this.region = zone.allocate(2 * stride(plan.size) + PAGE, {
      access: ['remote-read', 'remote-write'],
    });
    this.mine = divide(this.region.segment(), plan.size);
    this.nothing = this.region.segment(0, 0);
    this.completions = adapter.createEventDispatcher({ streams: ['dto'] });
    this.endpoint = zone.createEndpoint({
      requests: this.completions,
      receives: this.completions,
      maxRequests: depth,
      maxReceives: depth,
      maxSegments: 1,
    });
  }

  close(): void {
    for (const part of [this.endpoint, this.completions, this.region, this.region.zone])
      part.close();
  }

  /** Finds the same areas in the peer's memory. */
  locate(memory: RemoteSegment): Areas<RemoteSegment> {
    if (memory.length !== this.region.length) {
      throw new CommandError("the peer's memory does not match the size of the messages");
    }
    return divide(memory, this.plan.size);
  }

  /** Fills the receive queue for a reactor, which reposts each one that completes. */
  postReceives(sink: Segment): void {
    this.endpoint.cork();
    while (this.endpoint.receivesAvailable > 0) this.endpoint.postReceive(sink);
    this.endpoint.uncork();
  }

  /** Feeds completions to the reactor until it is done. It fails if the connection ends first. */
  async drive(reactor: Reactor, style = this.plan.style): Promise<void> {
    this.reactor = reactor;
    if (style === 'stream') {
      const pending = takeWhile(() => !reactor.done, true);
      await lastValueFrom(this.completions.events$.pipe(tap(this.handle), pending));
      return;
    }
    while (!this.spin(reactor)) await setImmediate();
  }

  private spin(reactor: Reactor): boolean {
    const { completions, handle } = this;
    for (let polls = 0; polls < POLLS_PER_YIELD && !reactor.done; polls++) {
      completions.drain(handle);
      reactor.look?.();
    }
    return reactor.done;
  }

  /** Receives are always posted, so the end of the connection shows here as their flush. */
  private readonly handle = (event: CompletionEvent): void => {
    if (event.status === 'success') this.reactor?.react(event);
    else throw new CommandError(`A ${event.operation} ended as '${event.status}'`);
  };
}

/** Keeps receives posted ahead in the promise style. */
export class ReceiveRing {
  private readonly posted: Promise<CompletionEvent>[];
  private oldest = 0;
  private taken = 0;

  constructor(
    private readonly lane: Lane,
    private readonly sink: Segment,
  ) {
    this.posted = Array.from({ length: lane.depth }, () => lane.endpoint.receive(sink));
  }

  take(): Promise<CompletionEvent> {
    return this.posted[(this.oldest + this.taken++) % this.posted.length];
  }

  /** Replaces the receives that were taken. Call it when no reply is waiting to be sent. */
  refill(): void {
    for (; this.taken > 0; this.taken--) {
      this.posted[this.oldest] = this.lane.endpoint.receive(this.sink);
      this.oldest = (this.oldest + 1) % this.posted.length;
    }
  }
}

/** The client's side of a test. It posts its receives when it is made, before connecting. */
export interface Initiator {
  /** Resolves once all the bytes have arrived. A latency test fills `micros`, an entry a trip. */
  run(server: Areas<RemoteSegment>, count: number, micros: Float32Array): Promise<void>;
}

/** The server's side. It answers until the connection ends, and then fails. */
export interface Responder {
  run(): Promise<void>;
}

/** Bytes that differ with their place and with the seed. */
export function fillPattern(bytes: Uint8Array, seed: number): Uint8Array {
  for (let i = 0; i < bytes.length; i++) bytes[i] = (i + seed) % 251;
  return bytes;
}

/** The seed of what the server offers to be read. */
export const SERVER_SEED = 1;
