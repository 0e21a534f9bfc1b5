/**
 * An RC queue pair: posting its work, and handling failure and close. Its `Connection` connects it.
 */
import { libc } from '../../ffi/libc/libc.js';
import { operation, verbs, WcStatus } from '../../ffi/rdma/verbs.js';
import { now } from '../../runtime/timers.js';
import type { ConnectionParameters, DialParameters } from '../../support/connection-options.js';
import { SystemError } from '../../support/system-error.js';
import type { SocketAddress } from '../attributes.js';
import type * as Contract from '../contract.js';
import type { PathOptions, QueuePairAddress } from '../queue-pair-address.js';
import type { Resolver } from '../routes.js';
import type { Span, WorkRequest } from '../work.js';
import type { ObjectEvent } from './async-events.js';
import { downcast } from './calls.js';
import { VerbsCompletionQueue } from './completion-queue.js';
import { type CompletionTarget, tagOf, WorkKind } from './completion-router.js';
import type { Context } from './context.js';
import { DirectConnection } from './direct-connection.js';
import { completionStatusOf } from './failures.js';
import {
  type Connection,
  type ConnectionOwner,
  type ManagedConnection,
  SILENT_FAILURE,
} from './manager.js';
import type { Dependent, NativeCompletionQueue } from './native-completion-queue.js';
import { NativeQueuePair } from './native-queue-pair.js';
import { emptyReadEntries } from './profile.js';
import { SendQueue } from './send-queue.js';
import { VerbsSharedQueue } from './shared-queue.js';
import { WindowBinder } from './window.js';
import { type ChainOptions, ReceiveChain, RequestChain } from './work-chain.js';

/** How long to wait for the device to finish with a failed queue pair. It usually takes microseconds. */
const DEVICE_TIMEOUT_MS = 100;

export class VerbsQueuePair implements Contract.QueuePair, CompletionTarget, Dependent {
  readonly sharesRequestRing: boolean;
  private readonly native: NativeQueuePair;
  private readonly slot: number;
  private readonly requestQueue: NativeCompletionQueue;
  private readonly receiveQueue: NativeCompletionQueue;
  private readonly sharedQueue: VerbsSharedQueue | undefined;
  readonly sendQueue: SendQueue;
  private readonly receives: ReceiveChain;
  readonly queuePairAddress: Contract.QueuePair['queuePairAddress'];
  private readonly managed: ManagedConnection;
  /** Made by the first call of `queuePairAddress`. */
  private direct: DirectConnection | undefined;
  /** `managed`, unless `connectQueuePair` has succeeded. */
  private connection: Connection;
  private binder: WindowBinder | undefined;
  /** Each function releases the entries reserved in one completion queue. */
  private readonly reservations: (() => void)[] = [];
  private usable = true;
  private closed = false;
  private sawLastWqe = false;

  constructor(
    private readonly context: Context,
    domain: number,
    emptySpan: Span | undefined,
    options: Contract.QueuePairOptions,
    readonly events: Contract.QueuePairEvents,
  ) {
    this.sharesRequestRing = events.rings !== undefined;
    this.sharedQueue = options.sharedQueue && downcast(options.sharedQueue, VerbsSharedQueue);
    const requestEntries = options.maxRequests + emptyReadEntries(context.profile);
    try {
      this.requestQueue = this.reserve(options.requestQueue, requestEntries);
      this.receiveQueue = this.reserve(options.receiveQueue, options.maxReceives, this.sharedQueue);
      const queues = {
        requests: this.requestQueue.handle,
        receives: this.receiveQueue.handle,
        shared: this.sharedQueue?.handle ?? 0,
      };
      this.native = new NativeQueuePair(context.profile, domain, queues, options);
    } catch (error) {
      for (const release of this.reservations) release();
      throw error;
    }
    this.slot = context.router.add(this, this.native.number);

    const chain = (call: 'post_send' | 'post_recv', kind: number, depth: number): ChainOptions => ({
      post: operation(context.handle, call),
      queue: this.native.handle,
      tag: tagOf(this.slot, kind),
      depth,
      maxSegments: options.maxSegments,
      emptySpan,
      onFailure: (errno) => this.postFailed(new SystemError(`ibv_${call}`, errno)),
    });
    const { maxInline } = this.native;
    const { maxRequests, maxReceives } = options;
    const sends = chain('post_send', WorkKind.request, maxRequests);
    this.sendQueue = new SendQueue(
      new RequestChain(sends, {
        ...context.profile,
        maxInline,
        trustsSerials: this.sharesRequestRing,
      }),
      context.profile,
      events,
      {
        postBind: (ticket) => this.binder?.post(ticket),
        onFailure: (error) => this.postFailed(error),
      },
    );
    this.receives = new ReceiveChain(chain('post_recv', WorkKind.receive, maxReceives));

    const owner: ConnectionOwner = {
      pollDevice: () => {
        this.drain();
        context.asyncEvents.read();
      },
      hasRequests: () => {
        const ring = events.rings?.requests;
        return ring === undefined || ring.posted !== ring.completed;
      },
      postEmptyRead: () => this.sendQueue.postEmptyRead(),
      established: (connection) => events.established(connection),
      ended: (end) => {
        this.refuseWork();
        events.ended(end);
      },
    };
    this.connection = this.managed = context.manager.createConnection(this.native, options, owner);
    // iWARP has no such addresses: its connections are TCP's.
    if (!context.profile.iwarp) {
      this.queuePairAddress = (gidIndex) =>
        (this.direct ??= new DirectConnection(context, this.native, options, owner)).address(
          gidIndex,
        );
    }
    for (const set of this.dependentSets()) set.add(this);
    context.asyncEvents.handlers.set(this.native.handle, (event) => this.handle(event));
  }

  connect(
    remote: SocketAddress,
    privateData: Uint8Array,
    parameters: DialParameters,
    resolver?: Resolver,
  ): void {
    this.managed.connect(remote, privateData, parameters, resolver);
  }

  accept(
    request: Contract.IncomingConnection,
    privateData: Uint8Array,
    parameters: ConnectionParameters,
  ): void {
    this.managed.accept(request, privateData, parameters);
  }

  connectQueuePair(peer: QueuePairAddress, options: PathOptions): Contract.ConnectionInfo {
    const direct = this.direct as DirectConnection;
    try {
      const connection = direct.connect(peer, options);
      this.connection = direct;
      return connection;
    } catch (cause) {
      // A queue pair that has reached RTR cannot go back to INIT.
      if (this.native.opened) this.break((cause as Error).message);
      throw cause;
    }
  }

  postRequest(request: WorkRequest): void {
    if (!this.usable) return;
    if (request.operation === 'bind') this.prepareBind(request);
    this.sendQueue.post(request);
  }

  postReceive(receive: WorkRequest): void {
    if (this.usable) this.receives.add(receive);
  }

  submit(): void {
    // Receives go first, as a request may be what makes the peer send.
    if (this.receives.count !== 0) this.receives.submit();
    if (this.receiveQueue.isIdle) this.receiveQueue.startPolling();
    if (!this.sendQueue.hasWaiting) return;
    if (this.requestQueue.isIdle) this.requestQueue.startPolling();
    this.sendQueue.submit();
  }

  disconnect(): void {
    this.connection.disconnect();
  }

  get isUnanswered(): boolean {
    return this.managed.isUnanswered;
  }

  close(): void {
    if (this.closed) return;
    this.closed = true;
    this.refuseWork();
    const { router, asyncEvents } = this.context;
    this.connection.abort();
    this.awaitLastWqe();
    // Some drivers discard a queue pair's completions as they destroy it; others add the last ones.
    this.drain();
    this.binder?.close();
    asyncEvents.handlers.delete(this.native.handle);
    for (const set of this.dependentSets()) set.delete(this);
    // Destruction is put off, so stop routing completions now. The slot stays reserved until then.
    if (this.connection.lingers) router.remove(this.slot, this.native.number);
    this.connection.release(() => {
      this.native.destroy();
      this.drain();
      router.remove(this.slot, this.native.number);
      router.freeSlot(this.slot);
      for (const release of this.reservations) release();
    });
  }

  break(detail: string): void {
    this.connection.end({ reason: 'broken', detail });
  }

  /** Ends the connection if the queue pair has entered the error state without an event. */
  checkHealth(): void {
    if (this.usable && this.native.failed) this.failWithoutCause(SILENT_FAILURE);
  }

  requestSucceeded(ticket: number): void {
    this.sendQueue.succeeded(ticket);
  }

  customCompleted(ticket: number): void {
    this.binder?.completed();
    this.sendQueue.succeeded(ticket);
  }

  workFailed(kind: number, id: number, code: number): void {
    const isRequest = kind === WorkKind.request || kind === WorkKind.custom;
    const actual = this.corrected(code, isRequest);
    const status = completionStatusOf(actual);
    // The DAT layer flushes an endpoint's own work, so only a shared receive's flush is reported.
    if (isRequest) this.sendQueue.failed(id, status);
    else if (kind === WorkKind.sharedReceive || status !== 'flushed') {
      this.events.receiveCompleted(id, status, 0);
    }
    if (status === 'flushed') {
      this.failWithoutCause(SILENT_FAILURE);
      return;
    }
    if (!isRequest && this.usable) this.awaitErrorState();
    const meaning = String(verbs().ibv_wc_status_str(actual));
    this.break(`a ${isRequest ? 'request' : 'receive'} failed: ${meaning}`);
  }

  /**
   * rxe reports a failed receive, then sends its NAK, and then enters the error state. Stopping the
   * queue pair in between would drop the NAK, and the sender would see only a flush.
   */
  private awaitErrorState(): void {
    const deadline = now() + DEVICE_TIMEOUT_MS;
    while (!this.context.profile.iwarp && !this.native.failed && now() < deadline)
      libc().sched_yield();
  }

  /** Returns the `ibv_wc_status` that the device should have reported: see `Profile`. */
  private corrected(code: number, isRequest: boolean): number {
    if (code !== WcStatus.IBV_WC_LOC_QP_OP_ERR) return code;
    const { misreportsLostPeers, misreportsLongMessages } = this.context.profile;
    if (isRequest) return misreportsLostPeers ? WcStatus.IBV_WC_RETRY_EXC_ERR : code;
    return misreportsLongMessages ? WcStatus.IBV_WC_LOC_LEN_ERR : code;
  }

  private reserve(
    completionQueue: Contract.CompletionQueue,
    depth: number,
    shared?: VerbsSharedQueue,
  ): NativeCompletionQueue {
    const queue = downcast(completionQueue, VerbsCompletionQueue);
    const native = shared?.attach(queue) ?? queue.reserve(depth);
    this.reservations.push(() => {
      if (shared === undefined) native.reserved -= depth;
      else shared.detach(queue);
    });
    return native;
  }

  /** The sets through which a failure of the device, a CQ or the SRQ reaches this queue pair. */
  private dependentSets(): Set<Dependent>[] {
    const queues = [this.requestQueue, this.receiveQueue, this.sharedQueue];
    return [this.context.queuePairs, ...queues.flatMap((queue) => queue?.dependents ?? [])];
  }

  private refuseWork(): void {
    this.usable = false;
    this.sendQueue.stop();
    this.receives.count = 0;
  }

  private prepareBind(request: WorkRequest): void {
    const tag = tagOf(this.slot, WorkKind.custom);
    this.binder ??= new WindowBinder(this.context.handle, this.native.handle, tag);
    try {
      this.binder.prepare(request);
    } catch (error) {
      this.postFailed(error as Error);
    }
  }

  private postFailed(cause: Error): void {
    this.failWithoutCause(`the device refused work: ${cause.message}`, cause);
  }

  private failWithoutCause(detail: string, cause?: Error): void {
    this.refuseWork();
    this.connection.failWithoutCause({ reason: 'broken', detail, cause });
  }

  private handle(event: ObjectEvent): void {
    if (event.type === 'first-message') {
      this.connection.onFirstMessage?.();
      return;
    }
    // Drain first, since a failed completion has a more precise cause than the event.
    this.drain();
    if (event.type === 'failed') {
      this.break(event.detail);
      return;
    }
    this.sawLastWqe = true;
    this.failWithoutCause(SILENT_FAILURE);
  }

  private drain(): void {
    this.requestQueue.drainIfOpen();
    if (this.receiveQueue !== this.requestQueue) this.receiveQueue.drainIfOpen();
  }

  /**
   * Blocks until `IBV_EVENT_QP_LAST_WQE_REACHED`, for at most `DEVICE_TIMEOUT_MS`. Before that
   * event the queue pair may hold an SRQ receive, which would be lost if it were destroyed.
   */
  private awaitLastWqe(): void {
    if (this.sharedQueue === undefined || this.context.profile.iwarp || !this.native.opened) return;
    const deadline = now() + DEVICE_TIMEOUT_MS;
    while (!this.sawLastWqe && now() < deadline) {
      libc().sched_yield();
      this.context.asyncEvents.read();
    }
  }
}
