/**
 * The holder's side of remote memory: see memory-handle.ts. It checks each access itself, since one
 * that the owner's device refused would break the connection.
 */
import { engine } from '../../runtime/engine.js';
import { markPeerError } from '../../runtime/peer-errors.js';
import { abortablesOf, checkWait, Pending, rejection } from '../../runtime/pending.js';
import { now } from '../../runtime/timers.js';
import { checkObject } from '../../support/arguments.js';
import {
  type Channel,
  DatError,
  type MemoryAccess,
  type Range,
  type ReadOptions,
  RemoteSegment,
  type WriteOptions,
} from '../channel/index.js';
import type { FrameWriter } from './frame-writer.js';
import { ACCESS_BITS, GrantLayout, MAX_HANDLES, REVOKE_GRACE_MS } from './memory-handle.js';
import { HEADER_SIZE, Kind, protocolError, setHeader } from './wire.js';

export const RELEASE_SIZE = HEADER_SIZE + 8;
/** For this long after it has read all that had arrived, a holder cannot have missed a Revoke. */
const LEASE_MS = REVOKE_GRACE_MS / 4;
const RIGHTS = ['read', 'write'] as const;

const staleError = (cause: string): DatError =>
  markPeerError(new DatError('DAT_INVALID_HANDLE', `The remote memory cannot be used: ${cause}`));
const REVOKED = 'its owner has revoked it';

const HANDLES_PER_COLLECTION = MAX_HANDLES / 8;

/**
 * Only a full collection releases the handles that the application has dropped, and they are too small to
 * cause one before their limit. V8 starts one when this much external memory is added. Its pages stay untouched.
 */
const encourageCollection = (): unknown => new ArrayBuffer(1 << 26);

const collected = new FinalizationRegistry<HeldHandle>((held) => held.release());

/** A peer's memory, whose handle it has sent in a value. It is valid on that connection only. */
export class RemoteMemory implements Disposable {
  readonly byteLength: number;
  /** What the owner allows. It is empty if the handle was revoked before it was sent. */
  readonly access: readonly MemoryAccess[];
  #held: HeldHandle | undefined;

  /** @internal */
  constructor(held: HeldHandle) {
    this.byteLength = held.segment.length;
    this.access = held.access;
    this.#held = held.retain();
    collected.register(this, held, this);
  }

  /** Without a tag, the codec might copy this as an ordinary object. */
  readonly [Symbol.toStringTag] = 'RemoteMemory';

  /** Reads by RDMA, and resolves with the bytes. Offsets and lengths count bytes. */
  read(options: ReadOptions = {}): Promise<Uint8Array> {
    return this.#start('read', undefined, options) as Promise<Uint8Array>;
  }

  /** Writes by RDMA. A call that is made once this has resolved finds the bytes in place. */
  write(data: ArrayBufferView, options: WriteOptions = {}): Promise<void> {
    return this.#start('write', data, options) as Promise<void>;
  }

  /** Lets the owner deregister the memory now, and not only once this object is garbage-collected. */
  release(): void {
    collected.unregister(this);
    this.#held?.release();
    this.#held = undefined;
  }

  /** Calls `release()`. */
  [Symbol.dispose](): void {
    this.release();
  }

  #start(
    right: MemoryAccess,
    data: ArrayBufferView | undefined,
    given: ReadOptions,
  ): Promise<unknown> {
    try {
      // On Node 20, adding `signal` to a spread copy would make a new hidden class each time.
      const options: ReadOptions = Object.assign({ signal: undefined }, checkObject(right, given));
      checkWait(`The ${right}`, options);
      if (this.#held === undefined) throw staleError('it has been released');
      return this.#held.start(right, data, options);
    } catch (error) {
      return rejection(error);
    }
  }
}

/** One of the peer's handles, shared by all the `RemoteMemory` objects that it has arrived as. */
export class HeldHandle {
  /** How many Grant frames have named it. */
  grants = 0;
  readonly access: readonly MemoryAccess[];
  /** The objects, and the values that have not been decoded yet. */
  private holders = 0;
  /** How many reads and writes may still reach the memory. */
  private transfers = 0;
  /** Stops the transfers that have no signal of their own. */
  private stopper: AbortController | undefined = undefined;
  private readonly ownStoppers = new Set<AbortController>();
  /** Why it can no longer be used, if so. */
  private staleCause: string | undefined = undefined;

  constructor(
    private readonly table: HeldHandles,
    readonly number: number,
    readonly segment: RemoteSegment,
    accessBits: number,
  ) {
    this.access = Object.freeze(RIGHTS.filter((right) => (accessBits & ACCESS_BITS[right]) !== 0));
    if (this.access.length === 0) this.staleCause = REVOKED;
  }

  retain(): this {
    this.holders++;
    return this;
  }

  release(): void {
    this.holders--;
    this.returnIfUnused();
  }

  invalidate(cause: string): void {
    this.staleCause ??= cause;
    this.stopper?.abort();
    for (const stopper of this.ownStoppers) stopper.abort();
    this.returnIfUnused();
  }

  start(
    right: MemoryAccess,
    data: ArrayBufferView | undefined,
    options: ReadOptions,
  ): Promise<unknown> {
    if (this.staleCause !== undefined) throw staleError(this.staleCause);
    if (!this.access.includes(right)) {
      const message = `The owner of the remote memory does not allow a ${right}`;
      throw markPeerError(new DatError('DAT_PRIVILEGES_VIOLATION', message));
    }
    const { isUpToDate } = this.table;
    if (!isUpToDate) options = withOwnRanges(options);
    const pending = new Pending<unknown>();
    const { channel } = this.table;
    const { signal } = options;
    const stopper = signal ? new AbortController() : (this.stopper ??= new AbortController());
    const forwardAbort = (): void => stopper.abort(signal?.reason);
    const finish = (): void => {
      if (signal !== undefined) abortablesOf(signal).delete(forwardAbort);
      this.ownStoppers.delete(stopper);
      this.transfers--;
      this.returnIfUnused();
    };
    const fail = (error: DatError): void => {
      const completion = (error as DatError | undefined)?.completion;
      const { staleCause } = this;
      const settle = (): void => {
        finish();
        if (staleCause !== undefined) pending.reject(staleError(staleCause));
      };
      // The owner chooses the length, so a range outside it must not end the process.
      if (error?.code === 'DAT_LENGTH_ERROR') markPeerError(error);
      if (staleCause === undefined) pending.reject(error);
      if (completion === undefined) settle();
      else completion.then(settle, settle);
    };
    const post = (): void => {
      const limited = Object.assign(options, { signal: stopper.signal });
      const transfer: Promise<unknown> =
        right === 'read'
          ? channel.read(this.segment, limited)
          : channel.write(data as ArrayBufferView, this.segment, limited);
      transfer.then((result) => {
        finish();
        pending.resolve(result);
      }, fail);
    };
    if (signal !== undefined) {
      abortablesOf(signal).add(forwardAbort);
      this.ownStoppers.add(stopper);
    }
    this.transfers++;
    if (isUpToDate) post();
    else this.table.whenUpToDate(post);
    return pending.promise;
  }

  private returnIfUnused(): void {
    if (this.transfers > 0 || (this.holders > 0 && this.staleCause === undefined)) return;
    this.table.giveBack(this);
  }
}

const release = new Uint8Array(RELEASE_SIZE);
const releaseView = new DataView(release.buffer);

/** The handles that the peer has sent over one connection. */
export class HeldHandles {
  /** How many of the channel's messages the connection has handled. */
  messagesHandled = 0;
  private readonly byNumber = new Map<number, HeldHandle>();
  /** The grants that have come since the last value, and so belong to the next. */
  private granted: HeldHandle[] | undefined = undefined;
  private leaseEnd = 0;
  private caughtUp = Promise.resolve();
  private postsWaiting = 0;
  private isOpen = true;

  constructor(
    readonly channel: Channel,
    private readonly writer: FrameWriter,
  ) {}

  onGrant(number: number, accessBits: number, grant: DataView): void {
    const isLive = (accessBits & (ACCESS_BITS.read | ACCESS_BITS.write)) !== 0;
    const held =
      (isLive ? this.byNumber.get(number) : undefined) ??
      new HeldHandle(this, number, segmentOf(grant), accessBits);
    if (isLive) this.byNumber.set(number, held);
    if (held.grants++ === 0 && isLive && this.byNumber.size % HANDLES_PER_COLLECTION === 0)
      encourageCollection();
    const count = (this.granted ??= []).push(held.retain());
    // An owner that has given up waiting for a Release may already have granted another in its place.
    if (count > MAX_HANDLES || this.byNumber.size > 2 * MAX_HANDLES) {
      throw protocolError('too many handles');
    }
  }

  /** Returns the handles of the value that has just arrived. The caller must release each. */
  takeGranted(): HeldHandle[] | undefined {
    const { granted } = this;
    this.granted = undefined;
    return granted;
  }

  onRevoke(number: number): void {
    this.byNumber.get(number)?.invalidate(REVOKED);
  }

  giveBack(held: HeldHandle): void {
    if (this.byNumber.get(held.number) !== held) return;
    this.byNumber.delete(held.number);
    setHeader(release, Kind.release, 0, 0, held.number);
    releaseView.setBigUint64(HEADER_SIZE, BigInt(held.grants), true);
    this.writer.send(release);
  }

  get isUpToDate(): boolean {
    return this.postsWaiting === 0 && now() < this.leaseEnd;
  }

  /**
   * Runs `post`, in call order, once the frames that have arrived lately have been handled. If this thread
   * has been blocked, a Revoke may be among them whose owner has stopped waiting.
   */
  whenUpToDate(post: () => void): void {
    if (this.postsWaiting++ === 0) this.caughtUp = this.catchUp();
    void this.caughtUp.then(() => {
      this.postsWaiting--;
      post();
    });
  }

  close(): void {
    this.isOpen = false;
    for (const held of this.byNumber.values()) held.invalidate('its connection has ended');
  }

  private async catchUp(): Promise<void> {
    const turn = (): Promise<void> => new Promise((resolve) => engine.afterEventLoop(resolve));
    do {
      this.leaseEnd = now() + LEASE_MS;
      // The first turn may end before the event loop has polled its descriptors.
      await turn();
      await turn();
      engine.step();
      const { messagesReceived } = this.channel.counters();
      while (this.isOpen && this.messagesHandled < messagesReceived) await turn();
    } while (this.isOpen && now() > this.leaseEnd + LEASE_MS);
  }
}

/** The caller may reuse its list as soon as the call returns. The channel checks the copy. */
function withOwnRanges(options: ReadOptions): ReadOptions {
  if (!Array.isArray(options.ranges)) return options;
  const copy = (range?: Range): Range =>
    ({ offset: range?.offset, length: range?.length }) as Range;
  return { ...options, ranges: Array.from(options.ranges as readonly Range[], copy) };
}

function segmentOf(grant: DataView): RemoteSegment {
  return RemoteSegment.from({
    address: grant.getBigUint64(GrantLayout.address, true),
    length: Number(grant.getBigUint64(GrantLayout.length, true)),
    key: grant.getUint32(GrantLayout.key, true),
  });
}
