/**
 * The registered memory of a session's large messages. In order of preference, a message moves in:
 *
 * 1. memory that the application has registered, or that is in the zone's registration cache;
 * 2. its own memory, registered for this transfer alone, which leaves the buffer transferable;
 * 3. a copy, in staging.
 */
import { types } from 'node:util';
import { isMainThread } from 'node:worker_threads';
import {
  DatError,
  type LocalMemoryRegion,
  type ProtectionZone,
  type RegionOptions,
  type RemoteSegment,
  type Segment,
} from '../../dat/index.js';
import { markPeerError } from '../../runtime/peer-errors.js';
import { invalidState, isResizable } from '../../support/arguments.js';
import { warnOfSlowPath } from '../../support/slow-path.js';
import type { MemoryAccess } from '../common/memory-access.js';
import type { CacheEntry } from '../common/registration-cache.js';
import { memlockLimit, returnMemlock, takeMemlock } from './memlock.js';
import type { SessionZone } from './session-zone.js';
import type { SharedDispatcher } from './shared-dispatcher.js';
import { Snapshots } from './snapshots.js';
import { Staging } from './staging.js';

/** Memory that large messages leave from and arrive in with no extra copy. */
export interface Registration extends Disposable {
  readonly bytes: Uint8Array;
  /**
   * Deregisters the memory, like `ibv_dereg_mr`, as soon as the messages that use it have moved.
   */
  close(): void;
}

/** Memory that the peer can read or write by itself. */
export interface ExposedMemory extends Disposable {
  /** What the peer needs for that. Send it `remote.encode()`. */
  readonly remote: RemoteSegment;
  /** Takes the memory back, like `ibv_dereg_mr`. An access that comes later breaks the channel. */
  close(): void;
}

/** From this length, registering a message's own buffer costs less than copying through staging. */
const MIN_DIRECT = 1 << 17;
const READABLE = { access: ['remote-read'] } as const;
const SOURCE = { ...READABLE, readOnly: true } as const;
const WRITABLE = { access: ['remote-write'] } as const;
const COPIED = 'Memory could not be registered, so large messages are copied';

/** A reference-counted hold on a memory region. `onClose` runs when its last holder releases it. */
export class Pinned {
  readonly bytes: Uint8Array;
  private holders = 1;

  constructor(
    readonly region: LocalMemoryRegion,
    private readonly onClose: () => void,
  ) {
    this.bytes = region.bytes;
  }

  hold(): this {
    this.holders++;
    return this;
  }

  release(): void {
    if (--this.holders === 0) this.close();
  }

  close(): void {
    if (this.holders < 0) return;
    this.holders = -1;
    this.onClose();
  }

  covers({ byteOffset, length }: Uint8Array): boolean {
    const offset = byteOffset - this.bytes.byteOffset;
    return offset >= 0 && offset + length <= this.bytes.length;
  }

  /** Returns the offset of `bytes` in the region, which must cover them. */
  offsetOf(bytes: Uint8Array): number {
    return bytes.byteOffset - this.bytes.byteOffset;
  }

  segmentOf(bytes: Uint8Array): Segment {
    return this.region.segment(this.offsetOf(bytes), bytes.length);
  }
}

/** The memory regions that one session holds. */
export class Memory {
  private readonly isDevice: boolean;
  /**
   * On iWARP the peer writes the answer to a read. A sink that lacks the right is pinned again by the
   * read, and a failure then breaks the connection, where one here only causes a copy.
   */
  private readonly sinkOptions: RegionOptions;
  /** Whether a registration has failed since the session was last idle. */
  private hasFailed = false;
  private readonly open = new Set<Pinned>();
  /** The regions from `allocate()`. They outlive the channel, until the application closes them. */
  private readonly allocations = new Set<Pinned>();
  /** The application's registrations and allocations, by their underlying buffer. */
  private readonly byBuffer = new Map<ArrayBufferLike, Set<Pinned>>();
  /** On a software device: the last buffer that `holdLocal` registered, for the next call. */
  private lastLocal: Pinned | undefined = undefined;
  private closed = false;

  /**
   * Takes over the caller's hold on `owner`. Keeps that, the dispatcher and with it the adapter,
   * until the last region has been closed.
   */
  constructor(
    private readonly shared: SharedDispatcher,
    private readonly owner: SessionZone,
    private readonly isCompact: boolean,
  ) {
    const { directMemoryAccess, transport } = shared.adapter.attributes;
    this.isDevice = directMemoryAccess;
    this.sinkOptions = transport === 'iwarp' ? WRITABLE : {};
    shared.retain();
  }

  get zone(): ProtectionZone {
    return this.owner.zone;
  }

  /** Returns a ring of bounce buffers, which the caller must close before this memory. */
  staging(readable: boolean): Staging {
    const { shared, owner } = this;
    const options = readable ? READABLE : this.sinkOptions;
    return new Staging(shared.pool, owner, options, owner.isJob && this.isCompact);
  }

  /** For a job's session. The caller must close them before this memory. */
  snapshots(): Snapshots {
    return new Snapshots(this.shared.pool, this.owner, this.isDevice);
  }

  /** See `RegistrationCache.evictingIfNeeded`. */
  evictingIfNeeded<T>(register: () => T): T {
    return this.owner.registrations.evictingIfNeeded(register);
  }

  /**
   * Allocates memory that a reader will borrow. It is garbage-collected, so a borrowed view stays
   * valid after the session ends.
   */
  sink(size: number): Pinned {
    // Terminating a worker frees its `ArrayBuffer`s while a device may still be writing to them, so
    // a worker uses a `SharedArrayBuffer`.
    const isShared = !isMainThread && this.isDevice;
    return this.pin(this.zone.register(new (isShared ? SharedArrayBuffer : ArrayBuffer)(size)));
  }

  /**
   * Registers all of an incoming message's new buffer, if that costs less than a copy through
   * staging. An RDMA device pins each page, so it takes a part at a time: see `pinSink`.
   */
  direct(bytes: Uint8Array): Pinned | undefined {
    const pays = bytes.length >= MIN_DIRECT && !this.isDevice;
    return pays ? this.pin(this.zone.registerPrivate(bytes)) : undefined;
  }

  /** Whether `pinSink` or `pinSource` is worth a try for this many bytes. */
  mayPin(length: number): boolean {
    return this.isDevice && length >= MIN_DIRECT && !this.hasFailed && this.zone.adapter.isUsable;
  }

  /**
   * Registers the sink of one read, unless it could be freed while the device writes to it: by a
   * transfer, which `isPrivate` rules out, or by terminating a worker.
   */
  pinSink(bytes: Uint8Array, isPrivate: boolean): Pinned | undefined {
    if (!(isPrivate && isMainThread) && !types.isSharedArrayBuffer(bytes.buffer)) return undefined;
    const { zone, sinkOptions } = this;
    return this.pinBriefly(bytes.length, (onClose) => {
      const region = this.evictingIfNeeded(() => zone.registerPrivate(bytes, sinkOptions));
      return this.pin(region, () => {
        region.close();
        onClose();
      });
    });
  }

  /**
   * Opens exactly these bytes to reads, until the last send that shares them has released them. The
   * device only reads them, so a buffer that is freed meanwhile corrupts nothing.
   */
  pinSource(bytes: Uint8Array): Pinned | undefined {
    if (isResizable(bytes.buffer)) return undefined;
    const { zone, registrations } = this.owner;
    const register = (): LocalMemoryRegion => zone.registerPrivate(bytes, SOURCE);
    return this.pinBriefly(bytes.length, (onClose) =>
      this.pinEntry(registrations.acquire(zone, bytes, true, register, 'while-in-use'), onClose),
    );
  }

  /** Puts an array in the zone's registration cache, which makes it untransferable, and holds it. */
  cache(array: ArrayBufferView, readable: boolean): Pinned {
    this.checkOpen();
    const { zone, registrations } = this.owner;
    const access = [...(readable ? READABLE.access : []), ...(this.sinkOptions.access ?? [])];
    const register = (): LocalMemoryRegion => zone.register(array, { access });
    const remoteRead = readable ? 'while-cached' : 'never';
    return this.pinEntry(registrations.acquire(zone, array, false, register, remoteRead));
  }

  /**
   * Like `hold`, for a reader's own memory. It caches a `SharedArrayBuffer`, which cannot be
   * transferred. An entry outlives its message, so that is left to `pinSink` where the peer could
   * still write to it, or where other connections could need its share of `RLIMIT_MEMLOCK`.
   */
  holdSink(bytes: Uint8Array): Pinned | undefined {
    const pinned = this.hold(bytes, false);
    if (pinned || !this.mayPin(bytes.length) || !types.isSharedArrayBuffer(bytes.buffer)) {
      return pinned;
    }
    if (this.sinkOptions === WRITABLE || memlockLimit() < Infinity) return undefined;
    return this.unlessRefused(() => this.cache(bytes, false));
  }

  /**
   * Like `holdSink`, for the local side of a one-sided read or write. A software device checks for a
   * detached buffer before each copy, so it can use any memory that has a fixed length.
   */
  holdLocal(bytes: Uint8Array, isSource: boolean, isPrivate: boolean): Pinned | undefined {
    if (this.isDevice) return isSource ? this.hold(bytes, false) : this.holdSink(bytes);
    if (isPrivate) return this.direct(bytes);
    const { buffer } = bytes;
    if (this.lastLocal?.bytes.buffer === buffer && this.lastLocal.covers(bytes)) {
      return this.lastLocal.hold();
    }
    if (bytes.length < MIN_DIRECT || isResizable(buffer)) return this.hold(bytes, false);
    const pinned = this.pin(this.zone.registerPrivate(new Uint8Array(buffer)));
    this.lastLocal?.release();
    return (this.lastLocal = pinned).hold();
  }

  /** Holds a registration that covers the bytes, with remote read access if asked. */
  hold(bytes: Uint8Array, readable: boolean): Pinned | undefined {
    const pinned = this.find(bytes);
    if (pinned !== undefined) return pinned.hold();
    const entry = this.findCached(bytes, readable);
    return entry && this.pinEntry(this.owner.registrations.use(entry));
  }

  /** Whether `hold` would find a registration that the peer can read. */
  isReadable(bytes: Uint8Array): boolean {
    return (this.find(bytes) ?? this.findCached(bytes, true)) !== undefined;
  }

  trim(): void {
    this.hasFailed = false;
    this.lastLocal?.release();
    this.lastLocal = undefined;
  }

  expose(
    memory: ArrayBufferView | ArrayBufferLike,
    rights: readonly MemoryAccess[],
  ): ExposedMemory {
    this.checkOpen();
    const options = {
      access: rights.map((right) => `remote-${right}` as const),
      readOnly: !rights.includes('write'),
    };
    const pinned = this.pin(this.evictingIfNeeded(() => this.zone.register(memory, options)));
    const close = (): void => pinned.close();
    return { remote: pinned.region.remote(), close, [Symbol.dispose]: close };
  }

  register(memory: ArrayBufferView | ArrayBufferLike): Registration {
    this.checkOpen();
    return this.publish(this.pin(this.zone.register(memory, READABLE)));
  }

  allocate(size: number): Registration {
    this.checkOpen();
    const pinned = this.pin(this.zone.allocate(size, READABLE));
    this.allocations.add(pinned);
    return this.publish(pinned);
  }

  /** Returns an application's registration that covers the bytes. */
  private find(bytes: Uint8Array): Pinned | undefined {
    if (this.byBuffer.size === 0) return undefined;
    for (const pinned of this.byBuffer.get(bytes.buffer) ?? []) {
      if (pinned.covers(bytes)) return pinned;
    }
    return undefined;
  }

  private findCached(
    bytes: Uint8Array,
    readable: boolean,
  ): CacheEntry<LocalMemoryRegion> | undefined {
    const remoteRead = readable ? 'while-cached' : 'never';
    return this.owner.registrations.find(this.zone, bytes, readable, remoteRead);
  }

  /** Holds the allocations that a queued message lies in, since closing an allocation wipes it. */
  holdAllocations(views: readonly Uint8Array[]): Pinned[] | undefined {
    if (this.allocations.size === 0) return undefined;
    const held = [];
    for (const { buffer } of views) {
      for (const pinned of this.byBuffer.get(buffer) ?? []) {
        if (this.allocations.has(pinned)) held.push(pinned.hold());
      }
    }
    return held;
  }

  /** Closes all regions but the allocations. The caller guarantees that the endpoint is closed. */
  close(): void {
    this.byBuffer.clear();
    this.lastLocal = undefined;
    for (const pinned of this.open) if (!this.allocations.has(pinned)) pinned.close();
    this.closed = true;
    this.releaseIfEmpty();
  }

  private checkOpen(): void {
    if (!this.closed) return;
    throw markPeerError(invalidState('The channel is closed, so it takes no more memory'));
  }

  private pin(region: LocalMemoryRegion, close = (): void => region.close()): Pinned {
    const pinned = new Pinned(region, () => {
      close();
      this.open.delete(pinned);
      this.allocations.delete(pinned);
      this.releaseIfEmpty();
    });
    this.open.add(pinned);
    return pinned;
  }

  private pinEntry(entry: CacheEntry<LocalMemoryRegion>, onClose?: () => void): Pinned {
    return this.pin(entry.registration, () => {
      this.owner.registrations.release(entry);
      onClose?.();
    });
  }

  /** Runs `pin` within the budget of memlock.ts. It must call `onClose` when it has unpinned. */
  private pinBriefly(length: number, pin: (onClose: () => void) => Pinned): Pinned | undefined {
    if (!takeMemlock(length)) {
      warnOfSlowPath(COPIED, 'they would pin over a quarter of "ulimit -l"; raise that limit');
      return undefined;
    }
    const onClose = (): void => returnMemlock(length);
    const pinned = this.unlessRefused(() => pin(onClose));
    if (pinned === undefined) onClose();
    return pinned;
  }

  private unlessRefused(pin: () => Pinned | undefined): Pinned | undefined {
    try {
      return pin();
    } catch (error) {
      if (!(error instanceof DatError)) throw error;
      this.hasFailed = true;
      warnOfSlowPath(COPIED, error);
      return undefined;
    }
  }

  private releaseIfEmpty(): void {
    if (!this.closed || this.open.size > 0) return;
    this.owner.release();
    this.shared.release();
  }

  /** Makes a region visible to `find`, and returns the application's handle to it. */
  private publish(pinned: Pinned): Registration {
    const { buffer } = pinned.bytes;
    const siblings = this.byBuffer.get(buffer) ?? new Set();
    this.byBuffer.set(buffer, siblings.add(pinned));
    const close = (): void => {
      if (!siblings.delete(pinned)) return;
      if (siblings.size === 0) this.byBuffer.delete(buffer);
      pinned.release();
    };
    return { bytes: pinned.bytes, close, [Symbol.dispose]: close };
  }
}
