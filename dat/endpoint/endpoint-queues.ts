import type {
  Arrival,
  ConnectionInfo,
  QueuePair,
  QueuePairEvents,
} from '../../provider/contract.js';
import { isBuiltIn } from '../../provider/registry.js';
import { SlotState } from '../../provider/work-ring.js';
import { invalidState } from '../../support/arguments.js';
import type { ConnectionEnd } from '../../support/connection-end.js';
import type { CompletionStatus, DatError } from '../../support/errors.js';
import type { EndpointSetup } from './endpoint-setup.js';
import type { Endpoint } from './endpoint.js';
import { describeFailure, type FailedStatus, noDispatcher } from './failures.js';
import type { SharedReceiveQueue } from './shared-receive-queue.js';
import { WorkQueue } from './work-queue.js';
import { Form, type Work } from './work.js';

/** Counts of an endpoint's successful operations and their bytes, and of its failures. */
export interface EndpointCounters {
  readonly sends: number;
  readonly bytesSent: number;
  readonly receives: number;
  readonly bytesReceived: number;
  readonly writes: number;
  readonly bytesWritten: number;
  readonly reads: number;
  readonly bytesRead: number;
  readonly atomics: number;
  readonly binds: number;
  /** Operations that failed, not counting those that were only flushed. */
  readonly failures: number;
}

/** The events that are passed on to the endpoint's state machine. */
export interface ConnectionEvents extends Pick<QueuePairEvents, 'established' | 'ended'> {
  /** Called when no request is outstanding any more, after `EndpointQueues.drainRequests`. */
  drained(): void;
}

/**
 * An endpoint's data path. It posts the work requests of the send queue (`requests`) and the
 * receive queue to the provider's queue pair, and handles their completions.
 */
export class EndpointQueues implements QueuePairEvents {
  setup: EndpointSetup;
  readonly requests: WorkQueue;
  readonly receives: WorkQueue;
  /** `undefined` once the connection has ended. */
  queuePair: QueuePair | undefined;
  /** The nesting depth of `cork()`. While it is above 0, posts are not submitted to the device. */
  corks = 0;
  /**
   * `queuePair`, if that reads the request ring itself. While this is `undefined`, each request is
   * passed to `queuePair.postRequest`, or flushed if there is no queue pair.
   */
  requestReader: QueuePair | undefined = undefined;
  /** The same for the receive ring. */
  receiveReader: QueuePair | undefined = undefined;
  /**
   * An SRQ's receives that completed before the provider reported `established`, and are held back
   * until it does. `undefined` from then on. The endpoint's own receives are held in their ring.
   */
  private early: Work[] | undefined = [];
  /**
   * Why the connection must break, if a failure came before `established`. The break is held back
   * until then, like the receives in `early`.
   */
  private earlyBreak: string | undefined = undefined;

  /**
   * How many receives this endpoint has consumed from the shared queue, whose events are still
   * queued.
   */
  held = 0;
  /** When `held` exceeds this, one `'high-watermark'` event is reported. */
  softWatermark = Infinity;
  /** When `held` exceeds this, the connection breaks. */
  hardWatermark = Infinity;
  private shared: SharedReceiveQueue | undefined;

  private failures = 0;
  /** @internal */
  readonly rings: QueuePairEvents['rings'];

  constructor(
    private readonly endpoint: Endpoint,
    setup: EndpointSetup,
    private readonly connection: ConnectionEvents,
  ) {
    this.setup = setup;
    this.shared = setup.options.sharedQueue;
    const maxSegments = (): number => this.setup.limits.maxSegments;
    this.requests = new WorkQueue(
      {
        limitName: 'maxRequests',
        endpoint,
        maxSegments,
        checkCanPost: (form) => this.checkCanRequest(form),
        start: (work) => this.startOther(work),
      },
      setup.zone,
      setup.limits.maxRequests,
      setup.requests,
    );
    this.receives = new WorkQueue(
      {
        limitName: 'maxReceives',
        endpoint,
        maxSegments,
        checkCanPost: (form) => this.checkCanReceive(form),
        start: (work) => this.startReceive(work),
      },
      setup.zone,
      setup.limits.maxReceives,
      setup.receives,
    );
    this.receives.isHeld = true;
    const { requests, receives } = this;
    this.rings = isBuiltIn(setup.zone.adapter.device) ? { requests, receives } : undefined;
    this.use(setup.createQueuePair(this));
  }

  private use(queuePair: QueuePair | undefined): void {
    this.queuePair = queuePair;
    const builtIn = this.rings === undefined ? undefined : queuePair;
    this.requestReader = builtIn?.sharesRequestRing === true ? builtIn : undefined;
    this.receiveReader = builtIn?.sharesReceiveRing === true ? builtIn : undefined;
  }

  /**
   * Only a connected endpoint takes requests, or a disconnected one, which flushes them like a
   * queue pair in the error state.
   */
  private checkCanRequest(form: Form): void {
    this.endpoint.checkOpen();
    const { state } = this.endpoint;
    if (state !== 'connected' && state !== 'disconnected') {
      const advice = state === 'disconnect-pending' ? '' : '; await connect() or accept() first';
      throw invalidState(`An endpoint that is '${state}' takes no requests${advice}`);
    }
    if (form === Form.post && this.setup.options.requests === undefined) {
      throw noDispatcher('requests');
    }
  }

  private checkCanReceive(form: Form): void {
    this.endpoint.checkOpen();
    if (this.shared !== undefined) {
      throw invalidState('This endpoint has a sharedQueue; post receives there');
    }
    if (form === Form.post && this.setup.options.receives === undefined) {
      throw noDispatcher('receives');
    }
  }

  startRequest(work: Work): void {
    if (this.requestReader === undefined) this.postRequest(work);
    if (this.corks === 0) this.queuePair?.submit();
  }

  /** Like `startRequest`, for a request that may be a bind. */
  startOther(work: Work): void {
    if (work.operation === 'bind') this.requestReader?.postRequest(work);
    this.startRequest(work);
  }

  private postRequest(work: Work): void {
    const { queuePair } = this;
    if (queuePair === undefined) this.requests.fail(work, 'flushed', this.setup.requests);
    else queuePair.postRequest(work);
  }

  startReceive(work: Work): void {
    if (this.receiveReader === undefined) this.postReceive(work);
    if (this.corks === 0) this.queuePair?.submit();
  }

  private postReceive(work: Work): void {
    const { queuePair } = this;
    if (queuePair === undefined) this.receives.fail(work, 'flushed', this.setup.receives);
    else queuePair.postReceive(work);
  }

  requestCompleted(id: number, status: CompletionStatus): void {
    const { requests } = this;
    const work = requests.slots[id];
    if (status === 'success') requests.succeed(work);
    else this.failed(work, status);
  }

  /** Starts a graceful disconnect: refuses new requests, and submits those that are corked. */
  drainRequests(): void {
    const { requests } = this;
    requests.recheck();
    this.corks = 0;
    this.queuePair?.submit();
    requests.onIdle = () => {
      requests.onIdle = undefined;
      this.connection.drained();
    };
    requests.checkIdle();
  }

  counters(): EndpointCounters {
    const { send, write, read, bind, ...atomics } = this.requests.tallies;
    const { receive } = this.receives.tallies;
    return {
      sends: send.operations,
      bytesSent: send.bytes,
      receives: receive.operations,
      bytesReceived: receive.bytes,
      writes: write.operations,
      bytesWritten: write.bytes,
      reads: read.operations,
      bytesRead: read.bytes,
      atomics: atomics['fetch-add'].operations + atomics['compare-swap'].operations,
      binds: bind.operations,
      failures: this.failures,
    };
  }

  receiveCompleted(
    id: number,
    status: CompletionStatus,
    length: number,
    arrival?: Arrival,
    value?: number,
  ): void {
    const { shared } = this;
    const work = shared === undefined ? this.receives.slots[id] : this.hold(shared, id);
    if (status !== 'success') {
      this.receiveFailed(work, status);
      return;
    }
    work.transferred = length;
    if (arrival !== undefined) this.arrived(work, arrival, value ?? 0);
    if (this.early === undefined) this.received(work);
    else if (shared === undefined) work.state = SlotState.started;
    else this.early.push(work);
  }

  private arrived(work: Work, arrival: Arrival, value: number): void {
    work.arrival = arrival;
    work.arrivalValue = value | 0;
    if (arrival === 'send-invalidate') this.endpoint.adapter.keyInvalidated(value >>> 0);
  }

  private received(work: Work): void {
    if (work.queue.isShared) work.queue.dispatcher = this.setup.receives;
    work.queue.succeed(work);
  }

  /** The endpoint's flush does not cover a shared queue's receive, so that is completed here. */
  private receiveFailed(work: Work, status: FailedStatus): void {
    this.failed(work, status);
    if (this.shared === undefined) return;
    work.fail(status);
    if (this.early === undefined) work.queue.fail(work, status, this.setup.receives);
    else this.early.push(work);
  }

  /** Takes a completed receive from the shared queue, and checks the watermarks. */
  private hold(shared: SharedReceiveQueue, id: number): Work {
    const work = shared.take(id);
    work.endpoint = this.endpoint;
    work.tally = this.receives.tallies.receive;
    if (++this.held > this.softWatermark) {
      this.softWatermark = Infinity;
      this.endpoint.adapter.reportAsyncEvent({ type: 'high-watermark', endpoint: this.endpoint });
    }
    if (this.held > this.hardWatermark) {
      this.breakWith(`it held more than its hard watermark of ${this.hardWatermark} receives`);
    }
    return work;
  }

  /**
   * Records a failure and breaks the connection. The flush that follows reports the failure, so
   * that completions stay in posting order.
   */
  private failed(work: Work, status: FailedStatus): void {
    if (status === 'flushed') return;
    work.fail(status);
    this.failures++;
    this.breakWith(describeFailure(work.operation, status));
  }

  private breakWith(detail: string): void {
    if (this.early === undefined) this.ended({ reason: 'broken', detail });
    else this.earlyBreak ??= detail;
  }

  established(info: ConnectionInfo): void {
    this.connection.established(info);
  }

  ended(end: ConnectionEnd): void {
    this.connection.ended(end);
  }

  /**
   * Delivers the receives that were held back in `early`. The endpoint is now connected, so their
   * handlers can reply.
   */
  releaseEarly(): void {
    const early = this.early ?? [];
    this.early = undefined;
    this.receives.isHeld = false;
    this.receives.complete(0);
    for (const work of early) {
      if (work.status === 'success') this.received(work);
      else work.queue.fail(work, work.status, this.setup.receives);
    }
    if (this.earlyBreak !== undefined) this.breakWith(this.earlyBreak);
  }

  private flushEarly(): void {
    for (const work of this.early?.splice(0) ?? []) {
      const status = work.status === 'success' ? 'flushed' : work.status;
      work.queue.fail(work, status, this.setup.receives);
    }
  }

  /** Destroys the queue pair, and flushes all work that has not completed. */
  close(end: DatError): void {
    this.requests.onIdle = undefined;
    this.queuePair?.close();
    this.use(undefined);
    this.flushEarly();
    this.requests.flush(end);
    this.receives.flush(end);
  }

  /** Creates a new queue pair after `close`, for a reset. */
  reopen(): void {
    this.setup.renewConnectionReservation();
    this.requests.rewind();
    this.receives.rewind();
    this.use(this.setup.createQueuePair(this));
    this.receives.isHeld = true;
    this.requests.end = this.receives.end = undefined;
    this.corks = 0;
    this.early = [];
    this.earlyBreak = undefined;
  }

  /** Creates a new queue pair for an attempt at another address, and posts the receives again. */
  replaceQueuePair(): void {
    this.queuePair?.close();
    this.use(undefined);
    this.use(this.setup.createQueuePair(this));
    for (const work of this.receives.inFlight()) this.postReceive(work);
    this.queuePair?.submit();
  }

  /**
   * Switches to a new setup and queue pair, and posts the receives again. On failure it releases
   * `setup`.
   */
  reconfigure(setup: EndpointSetup): void {
    let queuePair;
    try {
      this.checkReceivesFit(setup);
      queuePair = setup.createQueuePair(this);
    } catch (error) {
      setup.release();
      throw error;
    }
    this.queuePair?.close();
    this.use(queuePair);
    this.setup.release();
    this.setup = setup;
    this.shared = setup.options.sharedQueue;
    this.requests.reconfigure(setup.zone, setup.limits.maxRequests, setup.requests);
    this.receives.reconfigure(setup.zone, setup.limits.maxReceives, setup.receives);
    for (const work of this.receives.inFlight()) this.startReceive(work);
    this.receives.admit();
  }

  private checkReceivesFit({ zone, limits, options }: EndpointSetup): void {
    const posted = this.receives.inFlight();
    const fits = (work: Work): boolean =>
      zone === this.setup.zone &&
      work.spanCount <= limits.maxSegments &&
      (work.hasPromise || options.receives !== undefined);
    if (this.receives.outstanding > limits.maxReceives || !posted.every(fits)) {
      throw invalidState(
        `The endpoint's ${this.receives.outstanding} receives do not fit the new zone, depth, ` +
          'segment limit or dispatcher; modify it before posting them',
      );
    }
  }
}
