/** All of a channel's registered memory: its own, and the user's. */
import { isMainThread } from 'node:worker_threads';
import type { LocalMemoryRegion, ProtectionZone, Segment } from '../../dat/index.js';
import { peerError } from '../../runtime/peer-errors.js';
import { invalidState } from '../../support/arguments.js';
import { undetachableBuffer } from '../../support/forbid-transfer.js';
import type { SharedDispatcher } from './shared-dispatcher.js';

/** Memory that large messages leave from and arrive in with no extra copy. */
export interface Registration extends Disposable {
  readonly bytes: Uint8Array;
  /** Lets go of the memory, as soon as the messages that are using it have moved. */
  close(): void;
}

const MIN_DIRECT = 1 << 17;
const READABLE = { access: ['remote-read'] } as const;

/** A region that stays open for as long as anyone holds it. */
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

  /** Where bytes that it covers begin. */
  offsetOf(bytes: Uint8Array): number {
    return bytes.byteOffset - this.bytes.byteOffset;
  }

  segmentOf(bytes: Uint8Array): Segment {
    return this.region.segment(this.offsetOf(bytes), bytes.length);
  }
}

export class Memory {
  /** One for each channel, so that a key opens nothing to any other peer. */
  readonly zone: ProtectionZone;
  private readonly open = new Set<Pinned>();
  /** These are the user's to free, since they may hold data long after the channel has gone. */
  private readonly allocations = new Set<Pinned>();
  private readonly byBuffer = new Map<ArrayBufferLike, Set<Pinned>>();
  private closed = false;

  /** It holds the shared until the last of its memory has been freed. */
  constructor(private readonly shared: SharedDispatcher) {
    this.zone = shared.adapter.createProtectionZone();
    shared.retain();
  }

  /** Memory to send from. The adapter's own is what a peer on this host reaches fastest. */
  source(size: number, readable = false): Pinned {
    return this.pin(this.zone.allocate(size, readable ? READABLE : {}));
  }

  /** Memory to receive in. The collector frees it, so a borrowed view outlives the channel. */
  sink(size: number): Pinned {
    return this.pinSink(size, () => new ArrayBuffer(size));
  }

  /** Like `sink`, for memory that is lent out while receives are posted in other parts of it. */
  undetachableSink(size: number): Pinned {
    return this.pinSink(size, undetachableBuffer);
  }

  private pinSink(size: number, make: (size: number) => ArrayBuffer): Pinned {
    const shared = !isMainThread && this.shared.adapter.attributes.directMemoryAccess;
    const buffer = shared ? new SharedArrayBuffer(size) : make(size);
    return this.pin(this.zone.register(new Uint8Array(buffer, 0, size)));
  }

  /** Opens a new message's own buffer to the device, if that costs less than a copy into it. */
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
    const pinned = this.source(size, true);
    this.allocations.add(pinned);
    return this.publish(pinned);
  }

  /** A registration of the user's that covers these bytes, and if need be lets the peer read them. */
  find(bytes: Uint8Array, readable: boolean): Pinned | undefined {
    if (this.byBuffer.size === 0) return undefined;
    for (const pinned of this.byBuffer.get(bytes.buffer) ?? []) {
      if (pinned.covers(bytes) && (pinned.readable || !readable)) return pinned;
    }
    return undefined;
  }

  /** Closing an allocation wipes it, so those that these views lie in are held until released. */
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

  /** The caller guarantees that the endpoint is closed. */
  close(): void {
    this.byBuffer.clear();
    for (const pinned of this.open) if (!this.allocations.has(pinned)) pinned.close();
    this.closed = true;
    this.releaseIfEmpty();
  }

  private checkOpen(): void {
    if (!this.closed) return;
    throw peerError(invalidState('The channel is closed, so it takes no more memory'));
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
