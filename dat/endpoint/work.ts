import type { Arrival } from '../../provider/contract.js';
import { type RingSlot, SlotState } from '../../provider/work-ring.js';
import type { Destination, Operation, Window, WorkRequest } from '../../provider/work.js';
import type { Pending, Resolvers } from '../../runtime/pending.js';
import { invalidParameter, unboxed } from '../../support/arguments.js';
import { type CompletionStatus, DatError } from '../../support/errors.js';
import type { Entry } from '../events/event-list.js';
import type { CompletionEvent, DatagramEvent } from '../events/events.js';
import { LocalMemoryRegion } from '../memory/local-memory-region.js';
import { RemoteSegment } from '../memory/remote-segment.js';
import {
  EMPTY_SEGMENT,
  EMPTY_SPAN,
  type LocalMemory,
  type LocalSpan,
  Segment,
} from '../memory/segment.js';
import type { Endpoint } from './endpoint.js';
import type { FailedStatus } from './failures.js';
import type { WorkQueue } from './work-queue.js';

/** How a success is reported; see `ReportOptions`. A failure is always signalled. */
export const enum Report {
  signalled = 0,
  unsignalled = 1,
  suppressed = 2,
  /** A bit that is added to those while the work request has a promise or a `finish`. */
  hooked = 4,
  /** A bit that is set from the post until `WorkQueue.promiseOf`. */
  promiseDue = 8,
}

/** A request's *mode* has its `WorkFlag` bits, and above them its `Report`. */
export const enum Mode {
  flags = 0xff,
  reportShift = 8,
}

/** The two forms of each call: `postSend` completes on a dispatcher, and `send` with a promise. */
export const enum Form {
  post = 0,
  promise = 1,
}

/** The `Work.id` of a promise call that waits for a slot. */
export const NO_SLOT = -1;

export type WritableCompletion = { -readonly [Key in keyof CompletionEvent]: CompletionEvent[Key] };

/** A count of successful operations of one kind, and of their bytes. */
export class Tally {
  operations = 0;
  bytes = 0;
}

const NO_TALLY = new Tally();

/** A value of `Work.checked` that no caller can pass. */
const UNCHECKED = {};

/**
 * One slot of a work queue. It is the work request that the provider reads (`ibv_send_wr` or
 * `ibv_recv_wr`), and afterwards its work completion (`ibv_wc`). A vacant slot keeps its last
 * request, so that posting the same one again rewrites almost nothing.
 */
export class Work implements RingSlot {
  // The fields that every short message touches come first, so that they take few cache lines.
  next: this = this;
  state: SlotState = SlotState.vacant;
  ticket = 0;
  /** A `Report`. */
  report: number = Report.signalled;
  /** Where a success is counted. */
  tally = NO_TALLY;
  /** The region of the only span; `undefined` if the memory was a list or empty. */
  region: LocalMemoryRegion | undefined = undefined;
  /** Whether `WorkQueue.free` has more to do than to mark the slot as vacant. */
  needsCleanup = false;
  transferred = 0;
  cookie: unknown = undefined;
  contiguous = 0;
  flags = 0;
  firstSpan: LocalSpan = EMPTY_SPAN;
  /** The segment or region that has passed every check for `operation`, or else `UNCHECKED`. */
  checked: unknown = UNCHECKED;
  /** The queue's `posted` at the post. */
  sequence = 0;
  /** For a receive: whether the message carried immediate data or invalidated a key. */
  arrival: Arrival | undefined = undefined;
  /** What follows its completion on the dispatcher. */
  nextEntry: Entry | undefined = undefined;
  /** `'success'` from the post, unless `fail` is called. */
  status: CompletionStatus = 'success';
  segment = EMPTY_SEGMENT;
  operation: Operation = 'send';
  /** The endpoint that the work belongs to. A shared queue's receive has none until it completes. */
  endpoint = undefined as unknown as Endpoint;

  /** The immediate data or the invalidated key, as `arrival` indicates. */
  arrivalValue = 0;
  /** The promise of a call that has a limit, or has had to wait for a slot. */
  pending: Pending<unknown> | undefined = undefined;
  /** The promise of any other call. */
  resolvers: Resolvers<unknown> | undefined = undefined;
  /** A hook that binds and atomics run on completion. It returns the value of the promise. */
  finish: ((work: Work) => unknown) | undefined = undefined;
  /** Whether the slot is out of its ring, because posts came round to it while it was in use. */
  isUnlinked = false;

  readonly request: WorkRequest = this;
  spanCount = 0;
  length = 0;
  /** The scatter/gather list, without empty segments. Only the first `spanCount` are valid. */
  readonly spans: LocalSpan[] = [EMPTY_SPAN];
  remoteAddressHigh = 0;
  remoteAddressLow = 0;
  remoteKey = 0;
  immediate = 0;
  operand = 0n;
  compare = 0n;
  window: Window | undefined = undefined;
  access = 0;
  destination: Destination | undefined = undefined;

  id: number;

  constructor(
    readonly queue: WorkQueue,
    id: number,
    endpoint: Endpoint,
  ) {
    this.id = id;
    this.endpoint = endpoint;
    this.tally = queue.tallies.send;
  }

  /** Sets the operation, checks its local memory, and sets the scatter/gather list. */
  setLocal(operation: Operation, memory: LocalMemory, maxSegments?: number): void {
    // On Node 20, `instanceof` would take as long as the rest of this call.
    const kind = (memory as object | undefined)?.constructor;
    const segment = (
      kind === LocalMemoryRegion ? (memory as LocalMemoryRegion).whole : memory
    ) as Segment;
    const isSingle = (kind === Segment || kind === LocalMemoryRegion) && segment.span.length > 0;
    const written = operation !== 'send' && operation !== 'write' && operation !== 'bind';
    this.checked = UNCHECKED;
    if (operation !== this.operation) this.tally = this.queue.tallies[operation];
    this.operation = operation;
    this.status = 'success';
    if (isSingle) {
      const { span } = segment;
      this.checkSpan(span, written);
      this.segment = segment;
      this.firstSpan = this.spans[0] = span;
      this.spanCount = 1;
      this.length = span.length;
    } else {
      const list = Array.isArray(memory) ? memory : [memory];
      this.setList(list, written, maxSegments ?? this.queue.maxSegments);
    }
    // A bind moves no bytes, and so may be longer than any message.
    if (this.length > this.queue.maxLength && operation !== 'bind') throw this.tooLong();
    // Once any span has had 2 GiB or more, V8 keeps every span's length as a boxed number.
    const length = (this.transferred = unboxed(this.length));
    this.region = isSingle ? segment.span.region : undefined;
    const isMessage = operation === 'send' || operation === 'receive';
    this.contiguous = isMessage && this.spanCount === 1 ? length : 0;
    this.needsCleanup = this.mustForget || this.queue.isShared;
    if (isSingle) this.checked = memory;
  }

  /** Whether the slot must `forgetMemory` when it becomes vacant. */
  get mustForget(): boolean {
    return this.region?.collectable ?? true;
  }

  get isAwaited(): boolean {
    return (this.report & Report.promiseDue) !== 0;
  }

  get isSuppressed(): boolean {
    return this.report === Report.suppressed;
  }

  get hasPromise(): boolean {
    return this.pending !== undefined || this.resolvers !== undefined;
  }

  get isInFlight(): boolean {
    return this.state >= SlotState.posted;
  }

  /** Makes the next post check its memory in full. */
  uncheck(): void {
    this.checked = UNCHECKED;
  }

  fail(status: FailedStatus): void {
    this.status = status;
    this.uncheck();
  }

  /** Drops the slot's references, so that the application's memory can be collected. */
  forgetMemory(): void {
    this.uncheck();
    this.region = undefined;
    this.segment = EMPTY_SEGMENT;
    this.firstSpan = EMPTY_SPAN;
    for (let i = 0; i < this.spanCount; i++) this.spans[i] = EMPTY_SPAN;
  }

  private setList(list: readonly unknown[], written: boolean, maxSegments: number): void {
    if (list.length > maxSegments) {
      const rule = `at most ${maxSegments} (see maxSegments)`;
      throw invalidParameter('The number of segments', rule, list.length);
    }
    this.segment = EMPTY_SEGMENT;
    this.spanCount = this.length = 0;
    for (let i = 0; i < list.length; i++) {
      const entry = list[i];
      const segment = entry instanceof LocalMemoryRegion ? entry.whole : entry;
      if (!(segment instanceof Segment)) {
        throw invalidParameter('Local memory', 'a segment or a region (see pz.register)', entry);
      }
      if (i === 0) this.segment = segment;
      const { span } = segment;
      if (span.length === 0) continue;
      this.checkSpan(span, written);
      if (this.spanCount === 0) this.firstSpan = span;
      this.spans[this.spanCount++] = span;
      this.length += span.length;
    }
  }

  private checkSpan({ region }: LocalSpan, written: boolean): void {
    if (region.zone !== this.queue.zone || region.view.length === 0) throw unreachable(region);
    if (written && region.readOnly) throw readOnly();
  }

  private tooLong(): DatError {
    const message = `${this.length} bytes is more than the adapter's ${this.queue.maxLength}`;
    return new DatError('DAT_LENGTH_ERROR', `${message} for one operation; split it`);
  }

  setRemote(remote: RemoteSegment): void {
    if (
      (remote as object | undefined)?.constructor !== RemoteSegment ||
      remote.length < this.length
    ) {
      throw badRemote(remote, this.length);
    }
    this.remoteAddressHigh = remote.addressHigh;
    this.remoteAddressLow = remote.addressLow;
    this.remoteKey = remote.keyWord;
  }

  /**
   * Adds `change` to the count of operations on each of the work request's regions. A region cannot
   * close while its count is above 0. No pages are locked here.
   */
  pin(change: 1 | -1): void {
    const { region } = this;
    if (region === undefined) this.pinAll(change);
    else region.operations += change;
  }

  private pinAll(change: 1 | -1): void {
    for (let i = 0; i < this.spanCount; i++) this.spans[i].region.operations += change;
  }

  toEvent(): CompletionEvent | DatagramEvent {
    const event: WritableCompletion = {
      type: 'completion',
      operation: this.operation,
      status: this.status,
      length: this.transferred,
      cookie: this.cookie,
      endpoint: this.endpoint,
      segment: this.segment,
      immediate: undefined,
      written: false,
      invalidatedKey: undefined,
    };
    if (this.arrival !== undefined) this.describeArrival(event);
    return event;
  }

  /** Writes the completion into a reusable event, and returns the event to hand out. */
  describe(event: WritableCompletion): CompletionEvent | DatagramEvent {
    event.operation = this.operation;
    event.status = this.status;
    event.length = this.transferred;
    event.cookie = this.cookie;
    event.endpoint = this.endpoint;
    event.segment = this.segment;
    event.immediate = event.invalidatedKey = undefined;
    event.written = false;
    if (this.arrival !== undefined) this.describeArrival(event);
    return event;
  }

  private describeArrival(event: WritableCompletion): void {
    const field = this.arrival === 'send-invalidate' ? 'invalidatedKey' : 'immediate';
    event[field] = this.arrivalValue >>> 0;
    event.written = this.arrival === 'write-immediate';
  }
}

export function blankCompletion(): WritableCompletion {
  return {
    type: 'completion',
    operation: 'send',
    status: 'success',
    length: 0,
    cookie: undefined,
    endpoint: undefined as unknown as Endpoint,
    segment: EMPTY_SEGMENT,
    immediate: undefined,
    written: false,
    invalidatedKey: undefined,
  };
}

function unreachable(region: LocalMemoryRegion): DatError {
  // The `bytes` getter throws its own error if the region is closed or its buffer detached.
  const { length } = region.bytes;
  const message = `That region of ${length} bytes is in another protection zone`;
  return new DatError('DAT_PROTECTION_VIOLATION', `${message}; register it in this one too`);
}

function readOnly(): DatError {
  const message = 'This operation writes its local memory, but the region is read-only';
  return new DatError('DAT_PRIVILEGES_VIOLATION', message);
}

function badRemote(remote: unknown, length: number): DatError {
  if (!(remote instanceof RemoteSegment)) {
    return invalidParameter('Remote memory', 'a RemoteSegment', remote);
  }
  const message = `${length} local bytes do not fit a remote segment of ${remote.length}`;
  return new DatError('DAT_LENGTH_ERROR', `${message}; slice the local one`);
}
