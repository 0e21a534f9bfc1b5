/**
 * The latency tests: one operation at a time. The server echoes a send or a write, and has no part
 * in a read. Each end posts first, and reads the clock and reposts while the message travels.
 */
import { performance } from 'node:perf_hooks';
import type { CompletionEvent, RemoteSegment, Segment } from '../../dat/index.js';
import {
  type Areas,
  type Initiator,
  type Lane,
  type Reactor,
  ReceiveRing,
  type Responder,
  SUPPRESS,
} from './lane.js';
import { operationOf } from './plan.js';

export const LATENCY_DEPTH = 64;

const IMMEDIATE = { immediate: 0 } as const;
const SUPPRESSED_IMMEDIATE = { immediate: 0, suppress: true } as const;

/**
 * A write completes nothing at its target. A polling end watches the last byte, as perftest does;
 * the other styles need an event, from immediate data or, failing that, from an empty send.
 */
const watchesMemory = ({ plan }: Lane): boolean =>
  plan.test === 'write-lat' && plan.style === 'poll';

/** Gives the function that starts one leg of a trip, with a post. */
function poster(lane: Lane, source: Segment, peer: Areas<RemoteSegment>): () => void {
  const { endpoint, mine, nothing } = lane;
  const operation = operationOf(lane.plan.test);
  if (operation === 'send') return () => endpoint.postSend(source, SUPPRESS);
  if (operation === 'read') return () => endpoint.postRead(mine.inbox, peer.outbox);
  if (watchesMemory(lane)) return () => endpoint.postWrite(source, peer.inbox, SUPPRESS);
  if (endpoint.attributes.immediateData) {
    return () => endpoint.postWrite(source, peer.inbox, SUPPRESSED_IMMEDIATE);
  }
  return () => {
    endpoint.cork();
    endpoint.postWrite(source, peer.inbox, SUPPRESS);
    endpoint.postSend(nothing, SUPPRESS);
    endpoint.uncork();
  };
}

/** The same with a promise call. Nobody need await a send or a write: its failure ends receives. */
function caller(lane: Lane, source: Segment, peer: Areas<RemoteSegment>): () => Promise<unknown> {
  const { endpoint, mine, nothing } = lane;
  const operation = operationOf(lane.plan.test);
  if (operation === 'send') return () => endpoint.send(source);
  if (operation === 'read') return () => endpoint.read(mine.inbox, peer.outbox);
  if (endpoint.attributes.immediateData) return () => endpoint.write(source, peer.inbox, IMMEDIATE);
  return () => {
    endpoint.cork();
    void endpoint.write(source, peer.inbox);
    const sent = endpoint.send(nothing);
    endpoint.uncork();
    return sent;
  };
}

/** Times back-to-back trips with one reading of the clock each. */
class Stopwatch {
  laps = 0;
  private last = 0.5;
  private micros: Float32Array = new Float32Array(0);

  start(micros: Float32Array): void {
    this.micros = micros;
    this.laps = 0;
    this.last = performance.now();
  }

  lap(): void {
    const now = performance.now();
    this.micros[this.laps++] = (now - this.last) * 1000;
    this.last = now;
  }
}

class Pinger implements Initiator, Reactor {
  done = false;
  protected post: (() => void) | undefined = undefined;
  private count = 0;
  private readonly stopwatch = new Stopwatch();

  constructor(protected readonly lane: Lane) {
    lane.postReceives(lane.mine.inbox);
  }

  run(server: Areas<RemoteSegment>, count: number, micros: Float32Array): Promise<void> {
    this.post ??= poster(this.lane, this.lane.mine.outbox, server);
    this.count = count;
    this.done = false;
    this.stopwatch.start(micros);
    this.ping();
    return this.lane.drive(this);
  }

  react(event: CompletionEvent): void {
    this.answered();
    if (event.operation === 'receive') this.lane.endpoint.postReceive(event.segment);
  }

  protected ping(): void {
    this.post?.();
  }

  protected answered(): void {
    this.done = this.stopwatch.laps + 1 === this.count;
    if (!this.done) this.ping();
    this.stopwatch.lap();
  }
}

class WatchingPinger extends Pinger {
  private readonly sent = this.lane.mine.outbox.bytes.subarray(-1);
  private readonly echoed = this.lane.mine.inbox.bytes.subarray(-1);

  protected override ping(): void {
    this.sent[0] = this.echoed[0] + 1;
    super.ping();
  }

  look(): void {
    if (this.echoed[0] === this.sent[0]) this.answered();
  }
}

export function latencyInitiator(lane: Lane): Initiator {
  if (lane.plan.style !== 'promise')
    return new (watchesMemory(lane) ? WatchingPinger : Pinger)(lane);
  const echoes = new ReceiveRing(lane, lane.mine.inbox);
  const stopwatch = new Stopwatch();
  const isEchoed = lane.plan.test !== 'read-lat';
  let ping: (() => Promise<unknown>) | undefined;
  return {
    async run(server, count, micros) {
      ping ??= caller(lane, lane.mine.outbox, server);
      stopwatch.start(micros);
      let started = ping();
      for (let left = count; left > 0; left--) {
        await (isEchoed ? echoes.take() : started);
        if (left > 1) started = ping();
        stopwatch.lap();
        echoes.refill();
      }
    },
  };
}

export function latencyResponder(lane: Lane, client: Areas<RemoteSegment>): Responder {
  const { endpoint } = lane;
  const { inbox } = lane.mine;
  if (lane.plan.style === 'promise') {
    const pings = new ReceiveRing(lane, inbox);
    return {
      async run() {
        const echo = caller(lane, inbox, client);
        for (;;) {
          await pings.take();
          void echo();
          pings.refill();
        }
      },
    };
  }
  lane.postReceives(inbox);
  return {
    run() {
      const echo = poster(lane, inbox, client);
      const stamp = inbox.bytes.subarray(-1);
      let seen = 0;
      const react = (): void => {
        echo();
        endpoint.postReceive(inbox);
      };
      const look = (): void => {
        if (stamp[0] === seen) return;
        seen = stamp[0];
        echo();
      };
      return lane.drive({ done: false, react, look: watchesMemory(lane) ? look : undefined });
    },
  };
}
