/**
 * A session's one-sided reads and writes. They run in call order, and each is cut into chains of work
 * requests of which only the last is signalled. The local bytes are contiguous:
 *
 *     remote   |   | range 1 |      | range 0 |   | range 2 |
 *     local    | range 0 | range 1 | range 2 |
 *              |<----- chain ----->|<-chain->|
 *
 * Local memory is used in place if it is registered, or cheap to register. Otherwise a chain is copied
 * through staging. Where the link can read the peer's memory at once, a chain takes no work requests.
 */
import {
  DatError,
  type Endpoint,
  type LocalMemoryRegion,
  type RemoteSegment,
} from '../../dat/index.js';
import { type Dispatchable, engine } from '../../runtime/engine.js';
import { Pending } from '../../runtime/pending.js';
import { captureContext } from '../../runtime/streams.js';
import { lengthNow } from '../../support/arguments.js';
import { Fifo } from '../../support/fifo.js';
import { WaitQueue } from '../../support/wait-queue.js';
import type { Memory, Pinned } from './memory.js';
import { RESERVED_REQUESTS } from './packet-transport.js';
import type { Ranges } from './ranges.js';
import type { Staging } from './staging.js';

export const CHAIN_END = { cookie: 'chain' } as const;
const SUPPRESS = { suppress: true } as const;

/** Send queue entries that are left for rendezvous reads, probes and an open packet. */
const SPARE_REQUESTS = RESERVED_REQUESTS + 2;
/** A message waits behind the chains in flight, so they are bounded in bytes. */
const MAX_IN_FLIGHT = 1 << 22;
const MAX_CHAIN = MAX_IN_FLIGHT / 2;

/** One call of `read` or `write`. */
export class OneSidedCall {
  pending = new Pending<Uint8Array | undefined>(false);
  /** How many bytes have been posted, and how many of those have completed. */
  posted = 0;
  done = 0;
  /** Set by the first chain of work requests. */
  hasRequests = false;
  /** A registration of all of `local`. */
  pinned: Pinned | undefined = undefined;
  /** Whether no user can reach `local` until the call has finished. */
  isPrivate = false;
  onProgress: ((done: number, total: number) => void) | undefined = undefined;
  /** Once set, no more is posted, and the call fails when its chains have completed. */
  failure: { readonly error: unknown } | undefined = undefined;

  constructor(
    readonly isWrite: boolean,
    readonly local: Uint8Array,
    readonly remote: RemoteSegment,
    readonly ranges: Ranges,
  ) {}

  get isIntact(): boolean {
    return lengthNow(this.local) === this.ranges.total;
  }
}

interface Chain {
  readonly call: OneSidedCall;
  readonly length: number;
  /** The offset in staging, or -1. */
  readonly staged: number;
  /** The registration that was made for this chain alone, if any. */
  readonly pinned: Pinned | undefined;
}

export class RemoteAccess implements Dispatchable {
  bytesRead = 0;
  bytesWritten = 0;
  /** The calls that have bytes left to post. */
  private readonly waiting = new WaitQueue<OneSidedCall>();
  private readonly chains = new Fifo<Chain>();
  private bytesInFlight = 0;
  /** Whether the only chain has been copied already, and completes in the engine's next turn. */
  private isCopied = false;
  private readonly staging: Staging;

  constructor(
    private readonly endpoint: Endpoint,
    private readonly memory: Memory,
    private readonly owner: { tryProgress(): void; markActive(): void },
  ) {
    this.staging = memory.staging(false);
  }

  /** Queues a call that has at least one byte. The caller then has the session make progress. */
  add(call: OneSidedCall, onProgress: OneSidedCall['onProgress']): void {
    call.onProgress = onProgress && captureContext().bind(onProgress);
    call.pending.hold();
    this.waiting.push(call);
  }

  /** Posts no more of a call. Returns whether some of it is in flight. */
  stop(call: OneSidedCall, error: unknown): boolean {
    call.failure ??= { error };
    this.waiting.remove(call);
    if (call.done < call.posted) return true;
    call.pinned?.release();
    call.pinned = undefined;
    return false;
  }

  pump(): void {
    const { waiting, endpoint } = this;
    while (waiting.length > 0 && this.bytesInFlight < MAX_IN_FLIGHT && !this.isCopied) {
      const room = endpoint.requestsAvailable - SPARE_REQUESTS;
      if (room <= 0 || endpoint.state !== 'connected') return;
      const call = waiting.at(0);
      if (!call.isIntact) this.fail(call, detachedError());
      else if (this.wouldPassRead(call)) return;
      else if (!this.copyChain(call) && !this.postChain(call, room)) return;
      else if (call.posted === call.ranges.total) waiting.shift();
    }
  }

  dispatch(): void {
    this.isCopied = false;
    if (this.chains.length === 0) return;
    this.completed();
    this.owner.tryProgress();
  }

  /** Handles the successful completion of the oldest chain. This runs `onProgress`. */
  completed(): void {
    this.owner.markActive();
    const { call, length, staged, pinned } = this.chains.shift();
    const { total } = call.ranges;
    const { isIntact } = call;
    pinned?.release();
    if (staged !== -1) {
      const chunk = this.staging.lease.block.range(staged, length);
      if (!call.isWrite && isIntact) call.local.set(chunk, call.done);
      this.staging.give(staged, length);
    }
    this.bytesInFlight -= length;
    call.done += length;
    if (call.isWrite) this.bytesWritten += length;
    else this.bytesRead += length;
    try {
      if (!isIntact) throw detachedError();
      if (call.failure === undefined) call.onProgress?.(call.done, total);
    } catch (error) {
      call.failure ??= { error };
    }
    if (call.failure !== undefined) this.fail(call, call.failure.error);
    else if (call.done === total) {
      call.pinned?.release();
      call.pending.resolve(call.isWrite ? undefined : call.local);
    }
  }

  trim(): void {
    this.staging.trim();
  }

  /** Fails every call. The caller guarantees that the endpoint is closed. */
  close(error: DatError): void {
    this.staging.close();
    while (this.chains.length > 0) this.chains.shift().call.pending.rejectHandled(error);
    while (this.waiting.length > 0) this.waiting.shift().pending.rejectHandled(error);
  }

  /** The peer may place a write before it has answered an earlier read, so the write must wait. */
  private wouldPassRead({ isWrite }: OneSidedCall): boolean {
    const { chains } = this;
    return isWrite && chains.length > 0 && !chains.at(chains.length - 1).call.isWrite;
  }

  private fail(call: OneSidedCall, error: unknown): void {
    if (!this.stop(call, error)) call.pending.reject(error as DatError);
  }

  /** Returns whether it has read a chain with no work requests. */
  private copyChain(call: OneSidedCall): boolean {
    const readDirectly = this.endpoint.connection.info?.readDirectly;
    if (!readDirectly || call.isWrite || call.hasRequests || this.chains.length > 0) return false;
    const { local, posted, remote, ranges } = call;
    const length = Math.min(ranges.total - posted, MAX_CHAIN);
    const source = {
      remoteAddressHigh: remote.addressHigh,
      remoteAddressLow: remote.addressLow,
      remoteKey: remote.keyWord,
      length: remote.length,
    };
    const sink = length === ranges.total ? local : local.subarray(posted, posted + length);
    if (!readDirectly(sink, source, ranges.peek(length))) return false;
    this.addChain({ call, length, staged: -1, pinned: undefined });
    this.isCopied = true;
    engine.schedule(this);
    return true;
  }

  private addChain(chain: Chain): void {
    const { call, length } = chain;
    this.chains.push(chain);
    this.bytesInFlight += length;
    call.posted += length;
    if (call.posted < call.ranges.total) call.ranges.skip(length);
  }

  /** Posts up to `room` work requests of a call. Returns `false` if it must wait for staging. */
  private postChain(call: OneSidedCall, room: number): boolean {
    const { local, posted, isWrite } = call;
    const { memory, staging } = this;
    if (!call.hasRequests) call.pinned = memory.holdLocal(local, isWrite, call.isPrivate);
    call.hasRequests = true;
    let length = call.ranges.lengthOf(room, MAX_CHAIN);
    let staged = -1;
    let pinned;
    if (call.pinned === undefined && memory.mayPin(length)) {
      const bytes = local.subarray(posted, posted + length);
      pinned = isWrite ? memory.pinSource(bytes) : memory.pinSink(bytes, call.isPrivate);
    }
    const holder = call.pinned ?? pinned;
    if (holder === undefined) {
      length = Math.min(length, staging.maxChunk);
      if ((staged = staging.take(length)) === -1) return false;
      if (isWrite) staging.lease.block.bytes.set(local.subarray(posted, posted + length), staged);
    }
    const bounds = call.ranges.peek(length);
    this.addChain({ call, length, staged, pinned });
    if (holder === undefined) this.postRequests(call, bounds, staging.lease.region, staged);
    else this.postRequests(call, bounds, holder.region, holder.offsetOf(local) + posted);
    return true;
  }

  private postRequests(
    call: OneSidedCall,
    bounds: readonly number[],
    region: LocalMemoryRegion,
    at: number,
  ): void {
    const { endpoint } = this;
    endpoint.cork();
    for (let i = 0; i < bounds.length; at += bounds[i + 1], i += 2) {
      const local = region.segment(at, bounds[i + 1]);
      const remote = call.remote.slice(bounds[i], bounds[i + 1]);
      const options = i + 2 < bounds.length ? SUPPRESS : CHAIN_END;
      if (call.isWrite) endpoint.postWrite(local, remote, options);
      else endpoint.postRead(local, remote, options);
    }
    endpoint.uncork();
  }
}

const detachedError = (): DatError =>
  new DatError('DAT_INVALID_PARAMETER', 'The local memory was transferred or shrunk while in use');
