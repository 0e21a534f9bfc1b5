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
import type { RingSlot } from '../work-ring.js';
import { isAllocation, type Span, WorkFlag, type WorkRequest } from '../work.js';
import { bindArguments, downcast } from './calls.js';
import type { Profile } from './profile.js';
import { VerbsRegistration } from './registration.js';

/**
 * The most work requests in one post. A longer list is no cheaper per request, and delays the
 * first.
 */
const MAX_CHAIN = 64;
const TWO_TO_32 = 2 ** 32;
/**
 * A *signature* identifies a request of one span: the span's `serial` times this, plus 1 if the
 * request is unsignalled, plus 2 if it is a write.
 */
const SIGNATURES_PER_SPAN = 4;
/** It is not an integer, so that V8 stores the field as a double from the start. */
const NO_SERIAL = -0.5;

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

type Segments = Pick<WorkRequest, 'spans' | 'spanCount'>;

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
  protected readonly headerWords: number;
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
    this.postList();
  }

  /** Posts the entries up to `last`. */
  postList(): void {
    const errno = this.post();
    if (errno !== 0) this.onFailure(errno);
  }

  /**
   * Fills in the id and the segments of the next entry, and returns the entry's offset in words.
   */
  protected begin(request: Segments, id: number): number {
    if (this.full) this.submit();
    const at = this.count++ * this.stride;
    const { spans, spanCount } = request;
    this.words[at + ID] = id;
    this.words[at + SEGMENT_COUNT] = spanCount;
    for (let index = 0; index < spanCount; index++) this.setSegment(at, index, spans[index]);
    // irdma and erdma read the first SGE even if there is none.
    const first = at + this.headerWords;
    if (spanCount === 0) this.words.fill(0, first, first + SGE_WORDS);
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

  add(receive: Segments & { readonly id: number }): void {
    const at = this.begin(receive, receive.id);
    if (receive.spanCount === 0) this.useEmptySpan(at);
  }
}

const sendSignature = ({ serial }: Span, isSignalled: boolean): number =>
  serial * SIGNATURES_PER_SPAN + (isSignalled ? 0 : 1);

/** The driver reads inline data by its address, so a buffer that can be freed is checked each time. */
function mayRepeat({ firstSpan }: WorkRequest, sendFlags: number): boolean {
  return (sendFlags & IBV_SEND_INLINE) === 0 || isAllocation(firstSpan.registration.memory);
}

export interface RequestRules extends Partial<
  Pick<Profile, 'iwarp' | 'readsIntoAnySink' | 'fencesInSoftware'>
> {
  readonly maxInline: number;
  /** Whether spans come straight from the DAT layer. A copy of one would have its `serial`. */
  readonly trustsSerials?: boolean;
}

/** The send queue's chain, for every request but a bind. */
export class RequestChain extends WorkChain {
  /** For each entry that `mayRepeat`, the `signatureOf` its request; otherwise 0. */
  private readonly signatures = new Float64Array(this.capacity);
  /** The `serial` of the span of the last list, if that was one signalled send that `mayRepeat`. */
  private loneSerial = NO_SERIAL;
  private readonly trustsSerials: boolean;

  constructor(
    options: ChainOptions,
    private readonly rules: RequestRules,
  ) {
    super(ibvSendWr.size, options);
    this.trustsSerials = rules.trustsSerials === true;
  }

  get hasRoomForOne(): boolean {
    return this.count + 1 === this.capacity;
  }

  /**
   * If the last list was this send alone, renumbers it for `postList`. Otherwise returns `false`. No
   * entry may be waiting.
   */
  repeatLoneSend(slot: RingSlot, id: number): boolean {
    if (slot.contiguous === 0 || slot.flags !== 0) return false;
    if (slot.firstSpan.serial !== this.loneSerial) return false;
    this.words[ID] = id;
    return true;
  }

  override submit(): void {
    const signature = this.count === 1 ? this.signatures[0] : 0;
    this.loneSerial = signature === 0 ? NO_SERIAL : signature / SIGNATURES_PER_SPAN;
    super.submit();
  }

  /** Drops the entries that have not been posted, and repeats nothing from now on. */
  disable(): void {
    this.count = 0;
    this.loneSerial = NO_SERIAL;
  }

  /** The fast path of `add`, for a send that the entry last held. Otherwise it returns `false`. */
  repeatSend(slot: RingSlot, id: number, isSignalled: boolean): boolean {
    if (slot.contiguous === 0 || slot.flags !== 0 || !this.trustsSerials) return false;
    const { count } = this;
    if (this.signatures[count] !== sendSignature(slot.firstSpan, isSignalled)) return false;
    this.words[(Math.imul(count, this.stride) + ID) | 0] = id;
    this.count = (count + 1) | 0;
    return true;
  }

  /** Adds an entry. If it last held the same request, only the id and the target are written. */
  add(request: WorkRequest, id: number, isSignalled: boolean): void {
    const { count, words } = this;
    const signature = this.signatureOf(request, isSignalled);
    if (signature === 0 || count === this.capacity || signature !== this.signatures[count]) {
      this.addAnew(request, id, isSignalled, signature);
      return;
    }
    const at = Math.imul(count, this.stride);
    words[(at + ID) | 0] = id;
    if (request.operation === 'write') this.setRemote(at, IBV_WR_RDMA_WRITE, request);
    this.count = (count + 1) | 0;
  }

  /** Identifies a send or a write of one span with no flags, and is 0 for any other request. */
  private signatureOf(request: WorkRequest, isSignalled: boolean): number {
    if (!this.trustsSerials || request.spanCount !== 1 || request.flags !== 0) return 0;
    const base = sendSignature(request.firstSpan, isSignalled);
    if (request.operation === 'send') return base;
    return request.operation === 'write' ? base + 2 : 0;
  }

  private addAnew(request: WorkRequest, id: number, isSignalled: boolean, signature: number): void {
    const at = this.begin(request, id);
    const { words } = this;
    const { operation } = request;
    let flags = isSignalled ? IBV_SEND_SIGNALED : 0;
    if (operation === 'send') {
      words[at + OPCODE] = IBV_WR_SEND;
      if (this.fitsInline(request)) flags |= IBV_SEND_INLINE;
    } else if (operation === 'write') {
      this.setRemote(at, IBV_WR_RDMA_WRITE, request);
      if (this.fitsInline(request)) flags |= IBV_SEND_INLINE;
    } else if (operation === 'read') {
      this.setRemote(at, IBV_WR_RDMA_READ, request);
      if (request.spanCount === 0) this.useEmptySpan(at);
      if (this.rules.iwarp) this.useSinkKeys(at, request);
    } else this.setAtomic(at, request);
    words[at + FLAGS] = flags;
    this.signatures[this.count - 1] = signature !== 0 && mayRepeat(request, flags) ? signature : 0;
    if (request.flags !== 0) this.applyFlags(at, request);
  }

  private setRemote(at: number, opcode: number, request: WorkRequest): void {
    const { words } = this;
    words[at + OPCODE] = opcode;
    words[at + REMOTE_ADDRESS] = request.remoteAddressLow;
    words[at + REMOTE_ADDRESS + 1] = request.remoteAddressHigh;
    words[at + REMOTE_KEY] = request.remoteKey;
  }

  /** Throws if a registration fails: see `VerbsRegistration.sinkKey`. */
  private useSinkKeys(at: number, { spans, spanCount }: WorkRequest): void {
    for (let index = 0; index < this.words[at + SEGMENT_COUNT]; index++) {
      const { registration } = spanCount === 0 ? (this.emptySpan as Span) : spans[index];
      const key = downcast(registration, VerbsRegistration).sinkKey(this.rules.readsIntoAnySink);
      this.words[at + this.headerWords + index * SGE_WORDS + SGE_KEY] = key;
    }
  }

  private fitsInline({ length, flags, spans, spanCount }: WorkRequest): boolean {
    // Before rdma-core 44, irdma sends the first SGE alone, even if there is none.
    if (spanCount !== 1 || length > this.rules.maxInline) return false;
    // The post copies the bytes: before earlier reads fill them, or from a buffer that is detached.
    return (flags & WorkFlag.fence) === 0 && spans[0].registration.memory.bytes.length > 0;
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
    if (flags & WorkFlag.fence && !this.rules.fencesInSoftware) words[at + FLAGS] |= IBV_SEND_FENCE;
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
