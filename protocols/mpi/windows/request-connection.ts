/** The two ends of a connection for the requests of request-format.ts. */
import type {
  CompletionEvent,
  DatError,
  Endpoint,
  EventDispatcher,
  InterfaceAdapter,
  LocalMemoryRegion,
  ProtectionZone,
} from '../../../dat/index.js';
import type { Coroutine } from '../../../runtime/coroutine.js';
import { bytesOf } from '../../../support/arguments.js';
import { describe, protocolViolation } from '../errors.js';
import type { Job } from '../job.js';
import {
  type AreaFinder,
  encodeRequest,
  MAX_ELEMENTS_SIZE,
  MAX_REQUEST_SIZE,
  replySize,
  serveRequest,
  type ServiceRequest,
} from './request-format.js';
import { type Destination, RmaLink } from './rma-link.js';

/** Each end has one region: a reply, and then a request. */
const REQUEST_AT = MAX_ELEMENTS_SIZE;
const REGION_SIZE = REQUEST_AT + MAX_REQUEST_SIZE;

/** The origin's end. */
export class RequestConnection {
  readonly link: RmaLink;
  private readonly region: LocalMemoryRegion;

  constructor(
    private readonly job: Job,
    zone: ProtectionZone,
    rank: number,
    destination: Destination,
  ) {
    this.region = zone.allocate(REGION_SIZE);
    this.link = new RmaLink(job, zone, rank, 1).dial(destination);
  }

  call(request: ServiceRequest): Coroutine<void> {
    return this.link.run(this.exchange(request));
  }

  /** The caller guarantees that the link is closed. */
  free(): void {
    this.region.close();
  }

  private *exchange(request: ServiceRequest): Coroutine<void> {
    const { region } = this;
    const { endpoint } = this.link;
    const length = encodeRequest(request, region.bytes.subarray(REQUEST_AT));
    const reply = endpoint.startReceive(region.segment(0, MAX_ELEMENTS_SIZE));
    yield endpoint.startSend(region.segment(REQUEST_AT, length));
    yield reply;
    if (reply.result?.length !== replySize(request)) {
      const error = protocolViolation('it gave a reply of the wrong length for a window');
      this.job.fail(this.link.rank, `broke the protocol: ${error.message}`, error);
      throw error;
    }
    if (request.old !== undefined) bytesOf(request.old).set(region.bytes.subarray(0, request.size));
  }
}

/**
 * The target's end. It serves from the engine's turns, and so under `progress()` too, and does not
 * keep the process alive.
 */
export class RequestServer {
  readonly endpoint: Endpoint;
  private readonly region: LocalMemoryRegion;
  /** Whether the last reply's completion has yet to come. The next request may overtake it. */
  private isReplying = false;
  /** The length of a request that waits for that completion. */
  private waitingLength: number | undefined = undefined;

  /** `dispatcher` is from `createDispatcher`. */
  constructor(
    private readonly job: Job,
    zone: ProtectionZone,
    dispatcher: EventDispatcher<CompletionEvent>,
    private readonly origin: number,
    private readonly find: AreaFinder,
  ) {
    this.region = zone.allocate(REGION_SIZE);
    try {
      const queues = { requests: dispatcher, receives: dispatcher };
      this.endpoint = zone.createEndpoint({ ...queues, maxRequests: 1, maxReceives: 1 });
      this.endpoint.context = this;
      this.endpoint.postReceive(this.region.segment(REQUEST_AT));
    } catch (error) {
      this.close();
      throw error;
    }
  }

  /** Makes the one dispatcher of all of a rank's servers, so that an idle one adds nothing to a poll. */
  static createDispatcher(adapter: InterfaceAdapter): EventDispatcher<CompletionEvent> {
    const dispatcher = adapter.createEventDispatcher({ streams: ['dto'] });
    dispatcher.takeEvents((event) => (event.endpoint.context as RequestServer).onCompletion(event));
    return dispatcher;
  }

  close(): void {
    this.endpoint?.close();
    this.region.close();
  }

  private onCompletion({ operation, status, length }: CompletionEvent): void {
    // The origin reports a connection that it has lost while it needs it.
    if (status !== 'success' || !this.endpoint.isOpen) return;
    if (operation === 'send') this.isReplying = false;
    else this.waitingLength = length;
    if (this.isReplying || this.waitingLength === undefined) return;
    try {
      this.serve(this.waitingLength);
    } catch (error) {
      const isTheirs = (error as DatError).code === 'DAT_DTO_ERR_BAD_RESPONSE';
      if (isTheirs)
        this.job.fail(this.origin, `broke the protocol: ${(error as DatError).message}`, error);
      else this.job.fail(this.job.rank, `could not serve a window: ${describe(error)}`, error);
    }
  }

  private serve(length: number): void {
    const { endpoint, region } = this;
    const request = region.bytes.subarray(REQUEST_AT, REQUEST_AT + length);
    const replyLength = serveRequest(request, region.bytes, this.find);
    this.waitingLength = undefined;
    this.isReplying = true;
    // The origin may send its next request as soon as it has the reply.
    endpoint.postReceive(region.segment(REQUEST_AT));
    endpoint.postSend(region.segment(0, replyLength));
  }
}
