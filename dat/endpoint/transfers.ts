import { markPeerError } from '../../runtime/peer-errors.js';
import type { WaitOptions } from '../../runtime/pending.js';
import { invalidState, unsupported } from '../../support/arguments.js';
import type { DatError } from '../../support/errors.js';
import { AdapterResource } from '../adapter/resource.js';
import type { Connection } from '../connection/connection.js';
import type { CompletionEvent } from '../events/events.js';
import type { RemoteSegment } from '../memory/remote-segment.js';
import { type LocalMemory, readMemory } from '../memory/segment.js';
import type { EndpointQueues } from './endpoint-queues.js';
import { noDispatcher } from './failures.js';
import {
  ATOMIC_SIZE,
  type CookieOptions,
  describeAtomic,
  describeRead,
  describeReceive,
  describeSend,
  describeWrite,
  type PromiseCall,
  readWorkOptions,
  type ReportOptions,
  type RequestOptions,
  type SendOptions,
  type WriteOptions,
} from './operations.js';
import type { Describe } from './work-queue.js';
import type { Work } from './work.js';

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
    sink = readMemory(sink);
    options = readWorkOptions(options);
    const queues = this.queues;
    const { setup, receives } = queues;
    if (queues.queuePair === undefined || receives.depth === 0) this.checkCanReceive();
    if (!setup.hasReceiveDispatcher) throw noDispatcher('receives');
    const work = receives.next();
    describeReceive(work, sink, options);
    receives.claim(work);
    queues.startReceive(work);
  }

  /** The promise form of `postReceive`. */
  receive(sink: LocalMemory, options?: CookieOptions & WaitOptions): Promise<CompletionEvent> {
    sink = readMemory(sink);
    return this.queues.receives.promise('receive', options, (work, read) => {
      this.checkCanReceive();
      describeReceive(work, sink, read);
    });
  }

  /**
   * Sends one message, into the oldest receive that the peer has posted: `dat_ep_post_send`,
   * `IBV_WR_SEND`.
   */
  postSend(source: LocalMemory, options?: SendOptions & ReportOptions): void {
    source = readMemory(source);
    options = readWorkOptions(options);
    const work = this.nextRequest();
    describeSend(work, source, options);
    this.postRequest(work);
  }

  /** The promise form of `postSend`. */
  send(source: LocalMemory, options?: SendOptions & WaitOptions): Promise<CompletionEvent> {
    source = readMemory(source);
    return this.request('send', options, (work, read) => describeSend(work, source, read));
  }

  /**
   * Writes all of `source` to the start of `target`: `dat_ep_post_rdma_write`, `IBV_WR_RDMA_WRITE`.
   */
  postWrite(
    source: LocalMemory,
    target: RemoteSegment,
    options?: WriteOptions & ReportOptions,
  ): void {
    source = readMemory(source);
    options = readWorkOptions(options);
    const work = this.nextRequest();
    this.describeWrite(work, source, target, options);
    this.postRequest(work);
  }

  /** The promise form of `postWrite`. */
  write(
    source: LocalMemory,
    target: RemoteSegment,
    options?: WriteOptions & WaitOptions,
  ): Promise<CompletionEvent> {
    source = readMemory(source);
    return this.request('write', options, (work, read) =>
      this.describeWrite(work, source, target, read),
    );
  }

  /**
   * Fills all of `sink` from the start of `source`: `dat_ep_post_rdma_read`, `IBV_WR_RDMA_READ`.
   */
  postRead(
    sink: LocalMemory,
    source: RemoteSegment,
    options?: RequestOptions & ReportOptions,
  ): void {
    sink = readMemory(sink);
    options = readWorkOptions(options);
    const work = this.nextRequest();
    this.describeRead(work, sink, source, options);
    this.postRequest(work);
  }

  /** The promise form of `postRead`. */
  read(
    sink: LocalMemory,
    source: RemoteSegment,
    options?: RequestOptions & WaitOptions,
  ): Promise<CompletionEvent> {
    sink = readMemory(sink);
    return this.request('read', options, (work, read) =>
      this.describeRead(work, sink, source, read),
    );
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
    result = readMemory(result);
    options = readWorkOptions(options);
    const work = this.nextRequest();
    this.checkAtomics();
    describeAtomic(work, result, target, { add }, options);
    this.postRequest(work);
  }

  /** The promise form of `postFetchAdd`. */
  fetchAdd(
    result: LocalMemory,
    target: RemoteSegment,
    add: bigint | number,
    options?: RequestOptions & WaitOptions,
  ): Promise<AtomicCompletion> {
    result = readMemory(result);
    return this.request('fetchAdd', options, (work, read) => {
      this.checkAtomics();
      describeAtomic(work, result, target, { add }, read);
      work.finish = withOldValue;
    });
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
    result = readMemory(result);
    options = readWorkOptions(options);
    const work = this.nextRequest();
    this.checkAtomics();
    describeAtomic(work, result, target, { compare, swap }, options);
    this.postRequest(work);
  }

  /** The promise form of `postCompareSwap`. */
  compareSwap(
    result: LocalMemory,
    target: RemoteSegment,
    compare: bigint | number,
    swap: bigint | number,
    options?: RequestOptions & WaitOptions,
  ): Promise<AtomicCompletion> {
    result = readMemory(result);
    return this.request('compareSwap', options, (work, read) => {
      this.checkAtomics();
      describeAtomic(work, result, target, { compare, swap }, read);
      work.finish = withOldValue;
    });
  }

  /** @internal Checks the state, and returns a vacant slot to fill in and pass to `postRequest`. */
  nextRequest(): Work {
    const { setup, requests } = this.queues;
    if (this.connection.state !== 'connected' || !setup.hasRequestDispatcher) this.checkCanPost();
    return requests.next();
  }

  private checkCanPost(): void {
    if (this.connection.state !== 'connected') this.checkCanRequest();
    if (!this.queues.setup.hasRequestDispatcher) throw noDispatcher('requests');
  }

  /** @internal Takes the slot that `nextRequest` returned, and posts its work request. */
  postRequest(work: Work): void {
    this.queues.requests.claim(work);
    this.queues.startRequest(work);
  }

  /** @internal The promise form of any request. `describe` fills in the work request. */
  request<T>(call: PromiseCall, options: WaitOptions | undefined, describe: Describe): Promise<T> {
    return this.queues.requests.promise(call, options, (work, read) => {
      if (this.connection.state !== 'connected') this.checkCanRequest();
      describe(work, read);
    });
  }

  private describeWrite(
    work: Work,
    source: LocalMemory,
    target: RemoteSegment,
    options: WriteOptions | undefined,
  ): void {
    if (options?.immediate !== undefined && this.connection.info?.immediateData === false) {
      throw this.unsupported(
        'immediate data',
        'immediateData',
        this.adapter.attributes.immediateData,
      );
    }
    describeWrite(work, source, target, options);
  }

  private describeRead(
    work: Work,
    sink: LocalMemory,
    source: RemoteSegment,
    options: RequestOptions | undefined,
  ): void {
    this.checkReads();
    const maxSegments = Math.min(
      this.queues.requests.maxSegments,
      this.adapter.attributes.maxReadSegments,
    );
    describeRead(work, sink, source, maxSegments, options);
  }

  private checkReads(): void {
    if (this.connection.info?.maxReadsOut !== 0) return;
    const weAllow = this.queues.setup.limits.maxReadsOut > 0;
    throw this.unsupported('reads or atomics: one side allows none', 'maxReadsOut', weAllow);
  }

  private checkAtomics(): void {
    if (this.connection.info?.atomics === false) {
      throw this.unsupported('atomics', 'atomics', this.adapter.attributes.atomics);
    }
    this.checkReads();
  }

  /**
   * Returns the error for a feature that the connection lacks. If this side has the feature
   * (`weHaveIt`), the peer declined it, so the error is marked as a peer error.
   */
  private unsupported(feature: string, attribute: string, weHaveIt: boolean): DatError {
    const error = unsupported('This connection', feature, attribute);
    return weHaveIt ? markPeerError(error, this.connection.breakOnUnhandled()) : error;
  }

  /**
   * Checks a request on an endpoint that is not connected. Only a disconnected endpoint accepts it,
   * and flushes it like a queue pair in the error state.
   */
  private checkCanRequest(): void {
    this.checkOpen();
    const { state } = this.connection;
    if (state === 'disconnected') return;
    const advice = state === 'disconnect-pending' ? '' : '; await connect() or accept() first';
    throw invalidState(`An endpoint that is '${state}' takes no requests${advice}`);
  }

  private checkCanReceive(): void {
    this.checkOpen();
    if (this.queues.setup.options.sharedQueue === undefined) return;
    throw invalidState('This endpoint has a sharedQueue; post receives there');
  }
}

function withOldValue(work: Work): AtomicCompletion | undefined {
  const { region, offset } = work.spans[0];
  if (work.status !== 'success' || region.view.length === 0) return undefined;
  const result = new DataView(region.view.buffer, region.view.byteOffset + offset, ATOMIC_SIZE);
  return { ...(work.toEvent() as CompletionEvent), value: result.getBigUint64(0, true) };
}
