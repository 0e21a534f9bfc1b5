/** A session's protection zone, and the registered memory of its large messages. */
import { isMainThread } from 'node:worker_threads';
import type { LocalMemoryRegion, ProtectionZone, Segment } from '../../dat/index.js';
import { markPeerError } from '../../runtime/peer-errors.js';
import { invalidState } from '../../support/arguments.js';
import type { SharedDispatcher } from './shared-dispatcher.js';
import { Staging } from './staging.js';

/** Memory that large messages leave from and arrive in with no extra copy. */
export interface Registration extends Disposable {
  readonly bytes: Uint8Array;
  /**
   * Deregisters the memory, like `ibv_dereg_mr`, as soon as the messages that use it have moved.
   */
  close(): void;
}

/** From this length, registering a message's own buffer costs less than copying through staging. */
const MIN_DIRECT = 1 << 17;
const READABLE = { access: ['remote-read'] } as const;

/** A reference-counted memory region. It is closed when its last holder releases it. */
export class Pinned {
  readonly bytes: Uint8Array;
  readonly readable: boolean;
  private holders = 1;

  constructor(
    readonly region: LocalMemoryRegion,
    private readonly onClose: (pinned: Pinned) => void,
  ) {
    this.bytes = region.bytes;
    this.readable = region.access.includes('remote-read');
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
    this.region.close();
    this.onClose(this);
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

/** One session's PD, and the memory regions in it. */
export class Memory {
  /** A PD for this session alone, so that an rkey is of no use to any other peer. */
  readonly zone: ProtectionZone;
  private readonly open = new Set<Pinned>();
  /** The regions from `allocate()`. They outlive the channel, until the application closes them. */
  private readonly allocations = new Set<Pinned>();
  /** The application's registrations and allocations, by their underlying buffer. */
  private readonly byBuffer = new Map<ArrayBufferLike, Set<Pinned>>();
  private closed = false;

  /** Retains the dispatcher, and with it the adapter, until the last region has been closed. */
  constructor(private readonly shared: SharedDispatcher) {
    this.zone = shared.adapter.createProtectionZone();
    shared.retain();
  }

  /** Returns a ring of bounce buffers, which the caller must close before this memory. */
  staging(readable: boolean): Staging {
    return new Staging(this.shared.pool, this.zone, readable ? READABLE : {});
  }

  /**
   * Allocates memory that a reader will borrow. It is garbage-collected, so a borrowed view stays
   * valid after the session ends.
   */
  sink(size: number): Pinned {
    // Terminating a worker frees its `ArrayBuffer`s while a device may still be writing to them, so
    // a worker uses a `SharedArrayBuffer`.
    const isShared = !isMainThread && this.shared.adapter.attributes.directMemoryAccess;
    return this.pin(this.zone.register(new (isShared ? SharedArrayBuffer : ArrayBuffer)(size)));
  }

  /** Registers an incoming message's new buffer, if that costs less than a copy through staging. */
  direct(bytes: Uint8Array): Pinned | undefined {
    // An RDMA device would have to pin each page, and count it against the locked-memory limit.
    const pays = bytes.length >= MIN_DIRECT && !this.shared.adapter.attributes.directMemoryAccess;
    return pays ? this.pin(this.zone.registerPrivate(bytes)) : undefined;
  }

  register(memory: ArrayBufferView | ArrayBufferLike, readable: boolean): Registration {
    this.checkOpen();
    return this.publish(this.pin(this.zone.register(memory, readable ? READABLE : {})));
  }

  allocate(size: number): Registration {
    this.checkOpen();
    const pinned = this.pin(this.zone.allocate(size, READABLE));
    this.allocations.add(pinned);
    return this.publish(pinned);
  }

  /**
   * Returns an application's registration that covers the bytes, with remote read access if asked.
   */
  find(bytes: Uint8Array, readable: boolean): Pinned | undefined {
    if (this.byBuffer.size === 0) return undefined;
    for (const pinned of this.byBuffer.get(bytes.buffer) ?? []) {
      if (pinned.covers(bytes) && (pinned.readable || !readable)) return pinned;
    }
    return undefined;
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
    for (const pinned of this.open) if (!this.allocations.has(pinned)) pinned.close();
    this.closed = true;
    this.releaseIfEmpty();
  }

  private checkOpen(): void {
    if (!this.closed) return;
    throw markPeerError(invalidState('The channel is closed, so it takes no more memory'));
  }

  private pin(region: LocalMemoryRegion): Pinned {
    const pinned = new Pinned(region, this.forget);
    this.open.add(pinned);
    return pinned;
  }

  private readonly forget = (pinned: Pinned): void => {
    this.open.delete(pinned);
    this.allocations.delete(pinned);
    this.releaseIfEmpty();
  };

  private releaseIfEmpty(): void {
    if (!this.closed || this.open.size > 0) return;
    this.zone.close();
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
