/**
 * Maps a source's items through a pool. An item counts towards `concurrency` from when it is pulled
 * until the reader has taken its result, so a slow reader, or one slow item in order, slows the source.
 *
 *     source --> called, and called again if its server is lost --> finished --in order--> queue
 */
import { markPeerError } from '../../runtime/peer-errors.js';
import { Pending } from '../../runtime/pending.js';
import { nextMicrotask } from '../../runtime/timers.js';
import { checkBoolean, checkInteger } from '../../support/arguments.js';
import { Fifo } from '../../support/fifo.js';
import type { Balancer } from './balancer.js';
import { type Caller, ClientCall, Failure } from './client-call.js';
import { checkMethod, startCall } from './client.js';
import type { Connection } from './connection.js';
import { type Feed, ItemQueue } from './item-queue.js';
import { CALL_OPTIONS, type CallOptions, readCallOptions } from './options.js';
import { localBuffering, type Sink, Source, type Stream } from './source.js';
import type { OutgoingValue } from './values.js';

export interface MapOptions extends CallOptions {
  /** How many items may be between the source and the reader; 64 by default. */
  readonly concurrency?: number;
  /** Whether results come in the source's order, as they do by default, or as they finish. */
  readonly ordered?: boolean;
  /** How often an item is sent again after its server was lost; 3 by default. */
  readonly retries?: number;
  /** Milliseconds that each attempt may take. One that takes longer counts as lost. */
  readonly timeout?: number;
}

const MAP_OPTIONS = [...CALL_OPTIONS, 'concurrency', 'ordered', 'retries'] as const;

/** One item, through all its attempts. */
class Task implements Caller {
  call: ClientCall | undefined = undefined;
  /** Watches the timeout of the present attempt. */
  limit: Pending<void> | undefined = undefined;
  connection: Connection | undefined = undefined;
  losses = 0;
  outcome: { readonly result: unknown } | { readonly error: unknown } | undefined = undefined;

  constructor(
    private readonly map: PoolMap,
    readonly input: OutgoingValue,
  ) {}

  /** The timeout starts here, since time in the pool's own queue says nothing about a server. */
  onStart(connection: Connection): void {
    const { call, map } = this;
    this.connection = connection;
    if (map.timeout === undefined) return;
    this.limit = new Pending(false);
    this.limit.limit(`The call of '${map.method}'`, { timeout: map.timeout }, (error) =>
      call?.cancel(markPeerError(error), Failure.timedOut),
    );
  }

  resolve(result: unknown): void {
    this.limit?.resolve();
    this.map.onFinished(this, { result });
  }

  reject(error: unknown, failure: Failure): void {
    this.limit?.resolve();
    this.map.onFailed(this, error, failure);
  }
}

export class PoolMap implements Feed, Sink {
  readonly queue: ItemQueue;
  private readonly source: Source;
  private readonly concurrency: number;
  private readonly retries: number;
  readonly timeout: number | undefined;
  private readonly running = new Set<Task>();
  /** With `ordered`: the tasks whose outcomes are not in the queue yet. */
  private readonly inOrder: Fifo<Task> | undefined;
  /** How many items have been pulled whose results the reader has not taken. */
  private outstanding = 0;
  /** How the source has ended. That is reported after the results of its items. */
  private ending: { readonly error?: unknown } | undefined = undefined;
  private isStopped = false;

  constructor(
    private readonly balancer: Balancer,
    readonly method: string,
    items: Stream | Iterable<unknown>,
    given: MapOptions,
  ) {
    const options = readCallOptions('map', given, MAP_OPTIONS);
    const { concurrency = 64, ordered = true, retries = 3, signal } = options;
    checkMethod(method);
    this.concurrency = checkInteger('concurrency', concurrency, 1, 2 ** 24);
    this.retries = retries === Infinity ? retries : checkInteger('retries', retries, 0, 2 ** 30);
    this.inOrder = checkBoolean('ordered', ordered) ? new Fifo() : undefined;
    this.timeout = options.timeout;
    this.queue = new ItemQueue(balancer.loopRef, () => this.onTaken());
    this.source = new Source(this, localBuffering(options.overflow));
    this.queue.abortOn('The map', signal, () => this.cancel());
    balancer.maps.add(this);
    if (balancer.error === undefined) this.source.start(items);
    else this.fail(balancer.error);
  }

  cancel(): void {
    if (this.isStopped) return;
    this.isStopped = true;
    this.balancer.maps.delete(this);
    for (const { call } of this.running) {
      if (call !== undefined) this.balancer.withdraw(call);
      call?.abandon();
    }
    this.source.stop();
  }

  /** Fails the reader, after the results that are ready for it. */
  fail(error: unknown): void {
    this.cancel();
    this.queue.fail(error);
  }

  wantsItem(): boolean {
    return this.outstanding < this.concurrency;
  }

  put(input: OutgoingValue): void {
    const task = new Task(this, input.keep());
    this.outstanding++;
    this.running.add(task);
    this.inOrder?.push(task);
    this.send(task);
  }

  onSourceEnd(): void {
    this.ending = {};
    this.endIfDone();
  }

  onSourceError(error: unknown): void {
    this.ending = { error };
    this.endIfDone();
  }

  onFailed(task: Task, error: unknown, failure: Failure): void {
    if (this.isStopped) return;
    const isUnanswered = failure === Failure.lost || failure === Failure.timedOut;
    if (isUnanswered ? task.losses++ < this.retries : failure === Failure.notStarted)
      this.send(task);
    else this.onFinished(task, { error });
  }

  onFinished(task: Task, outcome: NonNullable<Task['outcome']>): void {
    const { inOrder } = this;
    this.running.delete(task);
    task.outcome = outcome;
    if (inOrder === undefined) this.deliver(task);
    else {
      if ('error' in outcome) this.source.stop();
      while (inOrder.length > 0 && inOrder.at(0).outcome) this.deliver(inOrder.shift());
    }
    this.endIfDone();
  }

  private deliver({ outcome }: Task): void {
    if (this.isStopped || outcome === undefined) return;
    if ('error' in outcome) this.fail(outcome.error);
    else this.queue.push(outcome.result, 0);
  }

  private send(task: Task): void {
    const call = (task.call = new ClientCall(this.method, task.input, task, undefined, undefined));
    call.avoided = task.connection;
    startCall(this.balancer, call, undefined);
  }

  /** This runs inside the reader's queue, which the source's code must not re-enter. */
  private onTaken(): void {
    if (this.outstanding-- === this.concurrency) nextMicrotask(() => this.source.pump());
  }

  private endIfDone(): void {
    const { ending } = this;
    if (ending === undefined || this.running.size > 0 || this.isStopped) return;
    this.cancel();
    if ('error' in ending) this.queue.fail(ending.error);
    else this.queue.end();
  }
}
