import { engine } from '../../runtime/engine.js';
import type { Pending, WaitOptions } from '../../runtime/pending.js';
import { AdapterResource } from '../adapter/resource.js';
import type { Connection } from '../connection/connection.js';
import type { CompletionEvent } from '../events/events.js';
import type { RemoteSegment } from '../memory/remote-segment.js';
import type { LocalMemory } from '../memory/segment.js';
import type { EndpointQueues } from './endpoint-queues.js';
import {
  type CookieOptions,
  fillReceive,
  fillSend,
  prepareAtomic,
  prepareRead,
  prepareReceive,
  prepareSend,
  prepareWrite,
  type PromiseCall,
  receiveModeOf,
  type ReportOptions,
  type RequestOptions,
  sendModeOf,
  type SendOptions,
  type WriteOptions,
} from './operations.js';
import type { Prepare } from './work-queue.js';
import { Form, Mode, Report, type Work } from './work.js';

/** The mode of a promise call that has no options. */
const AWAITED = (Report.hooked | Report.promiseDue) << Mode.reportShift;

export interface AtomicCompletion extends CompletionEvent {
  /** What the remote bytes held before the operation, as an unsigned number. */
  readonly value: bigint;
}

/**
 * The calls of an `Endpoint` that move data: DAT's data transfer operations (DTOs), `ibv_post_send`
 * and `ibv_post_recv`. Each has two forms. `postSend` throws if the queue is full, allocates
 * nothing, and completes on a dispatcher. `send` waits for a free slot, and settles its promise
 * instead. Either way the memory must be left alone until the operation has completed.
 */
export abstract class Transfers extends AdapterResource {
  /** @internal */
  abstract readonly connection: Connection;
  /** @internal */
  abstract readonly queues: EndpointQueues;

  /** How many requests can be posted now. */
  get requestsAvailable(): number {
    return this.queues.requests.available;
  }

  /** How many receives can be posted now. */
  get receivesAvailable(): number {
    return this.queues.receives.available;
  }

  /**
   * Holds back posts until the matching `uncork()`, which submits them together, like a chain of
   * work requests in one `ibv_post_send`.
   */
  cork(): void {
    this.queues.corks++;
  }

  /** Undoes one `cork()`. Undoing the last one submits the posts that were held back. */
  uncork(): void {
    const queues = this.queues;
    if (queues.corks > 0 && --queues.corks === 0) queues.queuePair?.submit();
  }

  /**
   * Posts a buffer for the peer's next send: `dat_ep_post_recv`, `ibv_post_recv`. It can be posted
   * before connecting.
   */
  postReceive(sink: LocalMemory, options?: CookieOptions & { unsignalled?: boolean }): void {
    const { queues } = this;
    const cookie = options?.cookie;
    const mode = receiveModeOf(options);
    const { receives } = queues;
    const work =
      receives.repost(Form.post, sink, mode, cookie) ??
      receives.claim(fillReceive(receives, Form.post, sink, mode, cookie));
    if (queues.corks === 0 || queues.receiveReader === undefined) queues.startReceive(work);
  }

  /** The promise form of `postReceive`. */
  receive(sink: LocalMemory, options?: CookieOptions & WaitOptions): Promise<CompletionEvent> {
    const { queues } = this;
    const { receives } = queues;
    const work =
      options === undefined ? receives.repost(Form.promise, sink, AWAITED, undefined) : undefined;
    if (work === undefined) return receives.promise('receive', options, prepareReceive, sink);
    queues.startReceive(work);
    return receives.promiseOf(work);
  }

  /**
   * Sends one message, into the oldest receive that the peer has posted: `dat_ep_post_send`,
   * `IBV_WR_SEND`.
   */
  postSend(source: LocalMemory, options?: SendOptions & ReportOptions): void {
    const { queues } = this;
    const { requests } = queues;
    let cookie, invalidate;
    let mode = 0;
    if (options !== undefined && (options as unknown) !== null) {
      ({ cookie, invalidate } = options);
      mode = sendModeOf(options);
    }
    const work =
      invalidate === undefined ? requests.repost(Form.post, source, mode, cookie) : undefined;
    // A corked post to a shared ring needs no call, which V8 often would not inline.
    if (work === undefined)
      this.postRequest(fillSend(requests, Form.post, source, mode, cookie, invalidate));
    else if (queues.corks === 0 || queues.requestReader === undefined) queues.startRequest(work);
  }

  /** The promise form of `postSend`. */
  send(source: LocalMemory, options?: SendOptions & WaitOptions): Promise<CompletionEvent> {
    const { queues } = this;
    const { requests } = queues;
    const work =
      options === undefined ? requests.repost(Form.promise, source, AWAITED, undefined) : undefined;
    if (work !== undefined) queues.startRequest(work);
    engine.replyWaiter = requests;
    if (work === undefined) return requests.promise('send', options, prepareSend, source);
    return requests.promiseOf(work);
  }

  /**
   * Writes all of `source` to the start of `target`: `dat_ep_post_rdma_write`, `IBV_WR_RDMA_WRITE`.
   */
  postWrite(
    source: LocalMemory,
    target: RemoteSegment,
    options?: WriteOptions & ReportOptions,
  ): void {
    this.postRequest(prepareWrite(this.queues.requests, Form.post, source, target, options));
  }

  /** The promise form of `postWrite`. */
  write(
    source: LocalMemory,
    target: RemoteSegment,
    options?: WriteOptions & WaitOptions,
  ): Promise<CompletionEvent> {
    const prepare: Prepare = (queue, form, memory, read) =>
      prepareWrite(queue, form, memory, target, read);
    return this.queues.requests.promise('write', options, prepare, source);
  }

  /**
   * Fills all of `sink` from the start of `source`: `dat_ep_post_rdma_read`, `IBV_WR_RDMA_READ`.
   */
  postRead(
    sink: LocalMemory,
    source: RemoteSegment,
    options?: RequestOptions & ReportOptions,
  ): void {
    this.postRequest(prepareRead(this.queues.requests, Form.post, sink, source, options));
  }

  /** The promise form of `postRead`. */
  read(
    sink: LocalMemory,
    source: RemoteSegment,
    options?: RequestOptions & WaitOptions,
  ): Promise<CompletionEvent> {
    const prepare: Prepare = (queue, form, memory, read) =>
      prepareRead(queue, form, memory, source, read);
    return this.queues.requests.promise('read', options, prepare, sink);
  }

  /**
   * Adds to the 8 aligned bytes at the start of `target`, and stores their old value in `result`:
   * `dat_ib_post_fetch_and_add`, `IBV_WR_ATOMIC_FETCH_AND_ADD`.
   */
  postFetchAdd(
    result: LocalMemory,
    target: RemoteSegment,
    add: bigint | number,
    options?: RequestOptions & ReportOptions,
  ): void {
    const { requests } = this.queues;
    this.postRequest(prepareAtomic(requests, Form.post, result, target, { add }, options));
  }

  /** The promise form of `postFetchAdd`. */
  fetchAdd(
    result: LocalMemory,
    target: RemoteSegment,
    add: bigint | number,
    options?: RequestOptions & WaitOptions,
  ): Promise<AtomicCompletion> {
    const prepare: Prepare = (queue, form, memory, read) =>
      prepareAtomic(queue, form, memory, target, { add }, read);
    return this.queues.requests.promise('fetchAdd', options, prepare, result);
  }

  /**
   * Replaces the 8 aligned bytes at the start of `target` with `swap` if they equal `compare`, and
   * stores their old value in `result`: `dat_ib_post_cmp_and_swap`, `IBV_WR_ATOMIC_CMP_AND_SWP`.
   */
  postCompareSwap(
    result: LocalMemory,
    target: RemoteSegment,
    compare: bigint | number,
    swap: bigint | number,
    options?: RequestOptions & ReportOptions,
  ): void {
    const { requests } = this.queues;
    this.postRequest(
      prepareAtomic(requests, Form.post, result, target, { compare, swap }, options),
    );
  }

  /** The promise form of `postCompareSwap`. */
  compareSwap(
    result: LocalMemory,
    target: RemoteSegment,
    compare: bigint | number,
    swap: bigint | number,
    options?: RequestOptions & WaitOptions,
  ): Promise<AtomicCompletion> {
    const prepare: Prepare = (queue, form, memory, read) =>
      prepareAtomic(queue, form, memory, target, { compare, swap }, read);
    return this.queues.requests.promise('compareSwap', options, prepare, result);
  }

  /**
   * @internal This and the next four are the promise calls, for a coroutine. They throw if a check
   * fails, and the result may have settled by the time they return.
   */
  startReceive(sink: LocalMemory): Pending<CompletionEvent> {
    const { receives } = this.queues;
    return receives.pendingOf(prepareReceive(receives, Form.promise, sink, undefined));
  }

  /** @internal */
  startSend(source: LocalMemory): Pending<CompletionEvent> {
    const { requests } = this.queues;
    return requests.pendingOf(prepareSend(requests, Form.promise, source, undefined));
  }

  /** @internal */
  startWrite(source: LocalMemory, target: RemoteSegment): Pending<CompletionEvent> {
    const { requests } = this.queues;
    return requests.pendingOf(prepareWrite(requests, Form.promise, source, target, undefined));
  }

  /** @internal */
  startRead(sink: LocalMemory, source: RemoteSegment): Pending<CompletionEvent> {
    const { requests } = this.queues;
    return requests.pendingOf(prepareRead(requests, Form.promise, sink, source, undefined));
  }

  /** @internal A fetch-and-add or, with `compare`, a compare-and-swap. */
  startAtomic(
    result: LocalMemory,
    target: RemoteSegment,
    operand: bigint,
    compare: bigint | undefined,
  ): Pending<AtomicCompletion> {
    const { requests } = this.queues;
    const values = compare === undefined ? { add: operand } : { compare, swap: operand };
    const work = prepareAtomic(requests, Form.promise, result, target, values, undefined);
    return requests.pendingOf(work);
  }

  /** @internal Checks the state, and returns a vacant slot to fill in and pass to `postRequest`. */
  nextRequest(): Work {
    return this.queues.requests.next(Form.post);
  }

  /** @internal Takes a slot that has been filled in, and posts its work request. */
  postRequest(work: Work): void {
    this.queues.startOther(this.queues.requests.claim(work));
  }

  /** @internal The promise form of `nextRequest` and `postRequest`. `describe` fills in the slot. */
  request<T>(call: PromiseCall, options: WaitOptions, describe: (work: Work) => void): Promise<T> {
    const { requests } = this.queues;
    const prepare = (): Work => {
      const work = requests.next(Form.promise);
      describe(work);
      return work;
    };
    return requests.promise(call, options, prepare, []);
  }
}
