/** One end of a `udapl perf` connection: its endpoint, its buffers and its completion loop. */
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
const WORD_SIZE = 4;
/**
 * A polling loop yields to the event loop after this many polls, so that a dead peer is noticed.
 */
const POLLS_PER_YIELD = 50_000;

/**
 * The parts of each end's one region. The first three start on a page boundary.
 *
 *     | receiveBuffer | sendBuffer | messageCount | finishedFlag |
 *       size bytes      size bytes   4 bytes        4 bytes
 */
export interface Buffers<Range> {
  /** Where messages arrive. Like perftest and UCX, we use one buffer for all of them. */
  readonly receiveBuffer: Range;
  readonly sendBuffer: Range;
  /** How many messages the server has received. It sends this at the end of each round. */
  readonly messageCount: Range;
  /**
   * Written by the client, at the server, when it has finished. A disconnect alone does not show
   * that, since a killed client disconnects too.
   */
  readonly finishedFlag: Range;
}

const pageAligned = (size: number): number => Math.ceil(size / PAGE) * PAGE;

function layOut<Range>(
  whole: { slice(offset: number, length: number): Range },
  size: number,
): Buffers<Range> {
  return {
    receiveBuffer: whole.slice(0, size),
    sendBuffer: whole.slice(pageAligned(size), size),
    messageCount: whole.slice(2 * pageAligned(size), WORD_SIZE),
    finishedFlag: whole.slice(2 * pageAligned(size) + WORD_SIZE, WORD_SIZE),
  };
}

/**
 * A test's state machine. The poll style feeds it from `drain`, and the stream style from
 * `events$`.
 */
export interface CompletionHandler {
  readonly done: boolean;
  onCompletion(event: CompletionEvent): void;
  /** Called after each poll, to detect an RDMA write, which has no completion at its target. */
  pollMemory?(): void;
}

export class Connection {
  readonly endpoint: Endpoint;
  readonly region: LocalMemoryRegion;
  readonly local: Buffers<Segment>;
  readonly empty: Segment;
  private readonly completions: EventDispatcher<CompletionEvent>;
  private handler: CompletionHandler | undefined = undefined;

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
    this.region = zone.allocate(2 * pageAligned(plan.size) + PAGE, {
      access: ['remote-read', 'remote-write'],
    });
    this.local = layOut(this.region.segment(), plan.size);
    this.empty = this.region.segment(0, 0);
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

  /** Returns the parts of the peer's region, which has the same layout as ours. */
  peerBuffers(memory: RemoteSegment): Buffers<RemoteSegment> {
    if (memory.length !== this.region.length) {
      throw new CommandError("the peer's memory does not match the size of the messages");
    }
    return layOut(memory, this.plan.size);
  }

  /** Fills the receive queue in the poll and stream styles. The handler reposts each receive. */
  postReceives(sink: Segment): void {
    this.endpoint.cork();
    while (this.endpoint.receivesAvailable > 0) this.endpoint.postReceive(sink);
    this.endpoint.uncork();
  }

  /**
   * Feeds completions to the handler until `handler.done`. Rejects if the connection ends first.
   */
  async drive(handler: CompletionHandler, style = this.plan.style): Promise<void> {
    this.handler = handler;
    if (style === 'stream') {
      const pending = takeWhile(() => !handler.done, true);
      await lastValueFrom(this.completions.events$.pipe(tap(this.dispatch), pending));
      return;
    }
    while (!this.spin(handler)) await setImmediate();
  }

  private spin(handler: CompletionHandler): boolean {
    const { completions, dispatch } = this;
    for (let polls = 0; polls < POLLS_PER_YIELD && !handler.done; polls++) {
      completions.drain(dispatch);
      handler.pollMemory?.();
    }
    return handler.done;
  }

  /**
   * Passes a completion to the handler, or throws if it failed. Receives are always posted, so a
   * lost connection shows here as a flushed receive.
   */
  private readonly dispatch = (event: CompletionEvent): void => {
    if (event.status === 'success') this.handler?.onCompletion(event);
    else throw new CommandError(`A ${event.operation} ended as '${event.status}'`);
  };
}

/** Keeps the receive queue full in the promise style: a ring of the posted receives' promises. */
export class ReceiveRing {
  private readonly posted: Promise<CompletionEvent>[];
  private oldest = 0;
  private taken = 0;

  constructor(
    private readonly connection: Connection,
    private readonly sink: Segment,
  ) {
    this.posted = Array.from({ length: connection.depth }, () => connection.endpoint.receive(sink));
  }

  take(): Promise<CompletionEvent> {
    return this.posted[(this.oldest + this.taken++) % this.posted.length];
  }

  /** Reposts the receives that were taken. Call it after sending a reply, off the timed path. */
  refill(): void {
    for (; this.taken > 0; this.taken--) {
      this.posted[this.oldest] = this.connection.endpoint.receive(this.sink);
      this.oldest = (this.oldest + 1) % this.posted.length;
    }
  }
}

/** The client's side of a test. Creating it posts its receives, so do that before connecting. */
export interface Initiator {
  /** Resolves once all the bytes have arrived. A latency test puts each trip's time in `micros`. */
  run(server: Buffers<RemoteSegment>, count: number, micros: Float32Array): Promise<void>;
}

/** The server's side. `run` responds until the connection ends, and then rejects. */
export interface Responder {
  run(): Promise<void>;
}

/** Fills `bytes` with a pattern that depends on the offset and on the seed. */
export function fillPattern(bytes: Uint8Array, seed: number): Uint8Array {
  for (let i = 0; i < bytes.length; i++) bytes[i] = (i + seed) % 251;
  return bytes;
}

/** The seed of the server's send buffer, which the read tests fetch. */
export const SERVER_SEED = 1;
