/**
 * The hot path: linked lists of work requests, laid out once and posted with one native call. The
 * driver copies what it is given, so each list starts again at entry 0. Only the `next` of the last
 * entry changes: it is set to NULL, and restored when a list of another length is posted.
 *
 *     +------------+------+------------+------+-     -+------------+------+--------+
 *     | ibv_*_wr 0 | SGEs | ibv_*_wr 1 | SGEs |  ...  | ibv_*_wr n | SGEs | bad_wr |
 *     +------------+------+------------+------+-     -+------------+------+--------+
 *        next ------------^  next ------------^
 */
import { Scratch, writePointer } from '../../ffi/memory/memory.js';
import type { NativeFunction } from '../../ffi/native.js';
import { ibvRdmaWr, ibvRecvWr, ibvSendWr, ibvSge } from '../../ffi/rdma/verbs-structs.js';
import { Ibv } from '../../ffi/rdma/verbs.js';
import { isAllocation, type Registration, type Span, WorkFlag, type WorkRequest } from '../work.js';
import { bindArguments } from './calls.js';
import type { VerbsRegistration } from './registration.js';

/**
 * The most work requests in one post. A longer list is no cheaper per request, and delays the
 * first.
 */
const MAX_CHAIN = 64;
const TWO_TO_32 = 2 ** 32;

// Offsets in 32-bit words. `ibv_send_wr` and `ibv_recv_wr` begin with the same fields.
const ID = ibvRecvWr.at.wr_id / 4;
const NEXT = ibvRecvWr.at.next / 4;
const SEGMENT_COUNT = ibvRecvWr.at.num_sge / 4;
const OPCODE = ibvSendWr.at.opcode / 4;
const FLAGS = ibvSendWr.at.send_flags / 4;
const IMMEDIATE = ibvSendWr.at.imm_data / 4;
const REMOTE_ADDRESS = ibvRdmaWr.at['wr.rdma.remote_addr'] / 4;
const REMOTE_KEY = ibvRdmaWr.at['wr.rdma.rkey'] / 4;
const SGE_WORDS = ibvSge.size / 4;
const SGE_ADDRESS = ibvSge.at.addr / 4;
const SGE_LENGTH = ibvSge.at.length / 4;
const SGE_KEY = ibvSge.at.lkey / 4;

const { IBV_SEND_FENCE, IBV_SEND_INLINE, IBV_SEND_SIGNALED, IBV_SEND_SOLICITED } = Ibv;
const { IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ } = Ibv;

type Segments = Pick<WorkRequest, 'id' | 'spans' | 'spanCount'>;
type InlineSource = Pick<VerbsRegistration, 'inlineSource'>;

export interface ChainOptions {
  /** The driver's `post_send`, `post_recv` or `post_srq_recv`. */
  readonly post: NativeFunction;
  /** The address of the `ibv_qp` or `ibv_srq` to post to. */
  readonly queue: number;
  /** The high word of each `wr_id`: see `WorkKind`. */
  readonly tag: number;
  readonly depth: number;
  readonly maxSegments: number;
  /** Posted in place of an empty list of segments, on a device with `Profile.needsSegment`. */
  readonly emptySpan: Span | undefined;
  readonly onFailure: (errno: number) => void;
}

/** A reusable list of work requests in native memory. Each entry is one request and its SGEs. */
class WorkChain {
  /** How many entries wait to be posted. */
  count = 0;
  protected readonly memory: Scratch;
  protected readonly words: Int32Array;
  protected readonly stride: number;
  protected readonly capacity: number;
  protected readonly emptySpan: Span | undefined;
  private readonly headerWords: number;
  /**
   * The entry whose `next` is NULL. It stays NULL after a post, since the next list is likely to
   * have the same length.
   */
  private last: number;
  /** Each entry's original `next` pointer, as two words. */
  private readonly links: Int32Array;
  private readonly post: () => number;
  private readonly onFailure: (errno: number) => void;

  constructor(headerSize: number, options: ChainOptions) {
    const size = headerSize + Math.max(options.maxSegments, 1) * ibvSge.size;
    this.capacity = Math.min(Math.max(options.depth, 1), MAX_CHAIN);
    this.headerWords = headerSize / 4;
    this.stride = size / 4;
    this.memory = new Scratch(this.capacity * size + 8);
    this.words = new Int32Array(this.memory.bytes.buffer);
    const { address, view } = this.memory;
    for (let at = 0; at < this.capacity * size; at += size) {
      this.words[at / 4 + ID + 1] = options.tag;
      writePointer(view, at + ibvRecvWr.at.next, address + at + size);
      writePointer(view, at + ibvRecvWr.at.sg_list, address + at + headerSize);
    }
    this.links = Int32Array.from(
      { length: 2 * this.capacity },
      (_, index) => this.words[(index >> 1) * this.stride + NEXT + (index & 1)],
    );
    this.last = this.capacity - 1;
    this.endAt(0);
    const badRequest = address + this.capacity * size;
    this.post = bindArguments(options.post, options.queue, address, badRequest);
    this.emptySpan = options.emptySpan;
    this.onFailure = options.onFailure;
  }

  get full(): boolean {
    return this.count === this.capacity;
  }

  /** Posts the waiting entries, of which there must be some. */
  submit(): void {
    if (this.last !== this.count - 1) this.endAt(this.count - 1);
    this.count = 0;
    const errno = this.post();
    if (errno !== 0) this.onFailure(errno);
  }

  /**
   * Fills in the id and the segments of the next entry, and returns the entry's offset in words.
   */
  protected begin(request: Segments): number {
    if (this.full) this.submit();
    const at = this.count++ * this.stride;
    const { spans, spanCount } = request;
    this.words[at + ID] = request.id;
    this.words[at + SEGMENT_COUNT] = spanCount;
    for (let index = 0; index < spanCount; index++) this.setSegment(at, index, spans[index]);
    return at;
  }

  protected useEmptySpan(at: number): void {
    if (this.emptySpan === undefined) return;
    this.words[at + SEGMENT_COUNT] = 1;
    this.setSegment(at, 0, this.emptySpan);
  }

  private setSegment(entry: number, index: number, span: Span): void {
    const { words } = this;
    const at = entry + this.headerWords + index * SGE_WORDS;
    const { address } = span;
    words[at + SGE_ADDRESS] = address;
    words[at + SGE_ADDRESS + 1] = address / TWO_TO_32;
    words[at + SGE_LENGTH] = span.length;
    words[at + SGE_KEY] = span.registration.localKey;
  }

  private endAt(entry: number): void {
    const { words, links, last, stride } = this;
    words[last * stride + NEXT] = links[2 * last];
    words[last * stride + NEXT + 1] = links[2 * last + 1];
    words[entry * stride + NEXT] = 0;
    words[entry * stride + NEXT + 1] = 0;
    this.last = entry;
  }
}

export class ReceiveChain extends WorkChain {
  constructor(options: ChainOptions) {
    super(ibvRecvWr.size, options);
  }

  add(receive: Segments): void {
    const at = this.begin(receive);
    if (receive.spanCount === 0) this.useEmptySpan(at);
  }
}

/**
 * The send queue's chain, for every request but a bind. All are signalled, since the DAT layer
 * expects a completion for each.
 */
export class RequestChain extends WorkChain {
  /**
   * The chain's capacity, or 0 after `disable`, so that one comparison in `addAgain` detects a full
   * chain and a disabled one.
   */
  private limit: number;
  /** For each entry that `mayRepeat`, its span's `serial`. */
  private readonly serials = new Float64Array(this.capacity);

  constructor(
    options: ChainOptions,
    private readonly maxInline: number,
    /** Whether spans come straight from the DAT layer. A copy of one would have its `serial`. */
    private readonly trustsSerials = false,
  ) {
    super(ibvSendWr.size, options);
    this.limit = this.capacity;
  }

  /**
   * The fast path of `add`, for an entry that last held the same operation on the same segment, with
   * no flags. Returns `false` in any other case.
   */
  addAgain(request: WorkRequest): boolean {
    const { count, words } = this;
    if (count >= this.limit || request.spanCount !== 1 || request.flags !== 0) return false;
    if (this.serials[count] !== request.firstSpan.serial) return false;
    const at = Math.imul(count, this.stride);
    const opcode = words[(at + OPCODE) | 0];
    const isSend = opcode === IBV_WR_SEND && request.operation === 'send';
    if (!isSend && !this.writeAgain(at, opcode, request)) return false;
    words[(at + ID) | 0] = request.id;
    this.count = (count + 1) | 0;
    return true;
  }

  private writeAgain(at: number, opcode: number, request: WorkRequest): boolean {
    const isWrite = opcode === IBV_WR_RDMA_WRITE && request.operation === 'write';
    if (isWrite) this.setRemote(at, opcode, request);
    return isWrite;
  }

  /**
   * Drops the entries that have not been posted, and makes `addAgain` return `false` from now on.
   */
  disable(): void {
    this.count = this.limit = 0;
  }

  add(request: WorkRequest): void {
    const at = this.begin(request);
    const { words } = this;
    const { operation } = request;
    let flags = IBV_SEND_SIGNALED;
    if (operation === 'send') {
      words[at + OPCODE] = IBV_WR_SEND;
      if (this.fitsInline(request)) flags |= IBV_SEND_INLINE;
    } else if (operation === 'write') {
      this.setRemote(at, IBV_WR_RDMA_WRITE, request);
      if (this.fitsInline(request)) flags |= IBV_SEND_INLINE;
    } else if (operation === 'read') {
      this.setRemote(at, IBV_WR_RDMA_READ, request);
      if (request.spanCount === 0) this.useEmptySpan(at);
    } else this.setAtomic(at, request);
    words[at + FLAGS] = flags;
    this.serials[this.count - 1] = this.mayRepeat(request, flags) ? request.firstSpan.serial : 0;
    if (request.flags !== 0) this.applyFlags(at, request);
  }

  /** The driver reads inline data by its address, so a buffer that can be freed is checked each time. */
  private mayRepeat({ spanCount, flags, spans }: WorkRequest, sendFlags: number): boolean {
    if (!this.trustsSerials || spanCount !== 1 || flags !== 0) return false;
    return (sendFlags & IBV_SEND_INLINE) === 0 || isAllocation(spans[0].registration.memory);
  }

  private setRemote(at: number, opcode: number, request: WorkRequest): void {
    const { words } = this;
    words[at + OPCODE] = opcode;
    words[at + REMOTE_ADDRESS] = request.remoteAddressLow;
    words[at + REMOTE_ADDRESS + 1] = request.remoteAddressHigh;
    words[at + REMOTE_KEY] = request.remoteKey;
  }

  private fitsInline({ length, flags, spans, spanCount }: WorkRequest): boolean {
    // A fenced request is never inline: the post would copy its buffer before earlier reads fill
    // it.
    if (length > this.maxInline || (flags & WorkFlag.fence) !== 0) return false;
    for (let index = 0; index < spanCount; index++) {
      const { inlineSource } = spans[index].registration as Registration & InlineSource;
      if (inlineSource.length === 0) return false;
    }
    return true;
  }

  private setAtomic(at: number, request: WorkRequest): void {
    const { view } = this.memory;
    const field = ibvSendWr.at;
    const adds = request.operation === 'fetch-add';
    const { IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_ATOMIC_CMP_AND_SWP } = Ibv;
    this.setRemote(at, adds ? IBV_WR_ATOMIC_FETCH_AND_ADD : IBV_WR_ATOMIC_CMP_AND_SWP, request);
    const first = adds ? request.operand : request.compare;
    view.setBigUint64(4 * at + field['wr.atomic.compare_add'], first, true);
    view.setBigUint64(4 * at + field['wr.atomic.swap'], request.operand, true);
    view.setInt32(4 * at + field['wr.atomic.rkey'], request.remoteKey, true);
  }

  private applyFlags(at: number, request: WorkRequest): void {
    const { words } = this;
    const { flags } = request;
    if (flags & WorkFlag.fence) words[at + FLAGS] |= IBV_SEND_FENCE;
    if (flags & WorkFlag.solicited) words[at + FLAGS] |= IBV_SEND_SOLICITED;
    if (flags & WorkFlag.immediate) {
      const sends = request.operation === 'send';
      words[at + OPCODE] = sends ? Ibv.IBV_WR_SEND_WITH_IMM : Ibv.IBV_WR_RDMA_WRITE_WITH_IMM;
      this.memory.view.setInt32(4 * (at + IMMEDIATE), request.immediate); // Big-endian on the wire.
    } else if (flags & WorkFlag.invalidate) {
      words[at + OPCODE] = Ibv.IBV_WR_SEND_WITH_INV;
      words[at + IMMEDIATE] = request.remoteKey;
    }
  }
}
