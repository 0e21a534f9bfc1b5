import { isMainThread } from 'node:worker_threads';
import { Access, type Registration } from '../../provider/work.js';
import { handlePeerError, markPeerError } from '../../runtime/peer-errors.js';
import {
  checkBoolean,
  checkChoices,
  checkRange,
  invalidState,
  NO_BYTES,
  readOptions,
  restOf,
  unsupported,
} from '../../support/arguments.js';
import { DatError, toDatError } from '../../support/errors.js';
import { AdapterResource } from '../adapter/resource.js';
import type { Backing } from './backing.js';
import type { ProtectionZone } from './protection-zone.js';
import { RemoteSegment } from './remote-segment.js';
import { Segment } from './segment.js';

export type RemoteAccess = 'remote-read' | 'remote-write' | 'remote-atomic';

export interface RegionOptions {
  /** What a peer that has the region's key may do (`IBV_ACCESS_REMOTE_*`). By default, nothing. */
  readonly access?: readonly RemoteAccess[];
  /**
   * Leaves out `IBV_ACCESS_LOCAL_WRITE`: the memory can only be the source of a send or a write, or
   * be read by a peer.
   */
  readonly readOnly?: boolean;
  /**
   * Lets peers address the first byte as 0. On an RDMA device, memory that is not page-aligned
   * starts at its offset in the page instead; `remote()` returns the right address either way. For
   * atomics the memory itself must be aligned to 8 bytes too.
   */
  readonly zeroBased?: boolean;
  /**
   * Lets the device place the bytes of messages and writes in any order, which some processors need
   * for full bandwidth: `IBV_ACCESS_RELAXED_ORDERING`. Only a completion then shows that data is in
   * place; polling its last byte does not. Devices without the feature ignore it.
   */
  readonly relaxedOrdering?: boolean;
}

export function readRegionOptions(options: RegionOptions): RegionOptions {
  return readOptions('a region', options, ['access', 'readOnly', 'zeroBased', 'relaxedOrdering']);
}

const BITS: Record<RemoteAccess, number> = {
  'remote-read': Access.remoteRead,
  'remote-write': Access.remoteWrite,
  'remote-atomic': Access.remoteAtomic,
};

/** Turns privileges into `Access` bits, given whether the memory may be written at all. */
export function accessBits(access: readonly RemoteAccess[], readOnly: boolean): number {
  const names = checkChoices('access', access, Object.keys(BITS) as RemoteAccess[]);
  const bits = names.reduce((all, name) => all | BITS[name], 0);
  if (readOnly && (bits & ~Access.remoteRead) !== 0) {
    const message = "A read-only region can be opened to a peer for 'remote-read' only";
    throw new DatError('DAT_PRIVILEGES_VIOLATION', message);
  }
  return bits;
}

/**
 * Records that an operation timed out while `work`, a work request of the same endpoint, was using
 * the region. The record is stale unless `work` is in flight with the same `sequence`.
 */
interface Timeout {
  readonly error: DatError;
  readonly work: { readonly sequence: number; readonly isInFlight: boolean };
  readonly sequence: number;
}

/** A dummy word: `sync` uses an atomic operation on it as a memory barrier. */
const fence = new Int32Array(new SharedArrayBuffer(4));

/**
 * Registered memory: DAT's LMR, a verbs memory region (`ibv_mr`). Its properties are those of
 * `dat_lmr_query`.
 */
export class LocalMemoryRegion extends AdapterResource {
  readonly zone: ProtectionZone;
  readonly length: number;
  readonly access: readonly RemoteAccess[];
  readonly readOnly: boolean;

  /** @internal */
  readonly registration: Registration;
  /** @internal */
  readonly backing: Backing;
  /** @internal The segment that covers the whole region. */
  readonly whole: Segment;
  /**
   * @internal The region's bytes. The view is empty once the region is closed or its buffer
   * detached, so one check of its length covers both.
   */
  view: Uint8Array;
  /** @internal See `Backing.collectable`. */
  readonly collectable: boolean;
  /** @internal How many segments of outstanding operations lie in the region. */
  operations = 0;
  /** @internal How many remote regions are bound to it. */
  boundWindows = 0;
  /** @internal */
  timeout: Timeout | undefined = undefined;
  private isRegistered = true;

  /**
   * @internal The region owns `backing`, and releases it if the registration fails. Check that the
   * adapter is usable before making `backing`: if it is not, this throws without releasing.
   */
  constructor(zone: ProtectionZone, backing: Backing, options: RegionOptions) {
    super('local-region', zone.adapter);
    try {
      this.registration = register(zone, backing, options);
    } catch (error) {
      backing.release();
      throw toDatError(`register ${backing.memory.length} bytes`, error);
    }
    this.zone = zone;
    this.length = backing.memory.length;
    this.access = Object.freeze([...(options.access ?? [])]);
    this.readOnly = Boolean(options.readOnly);
    this.backing = backing;
    this.collectable = backing.collectable;
    this.view = backing.memory.bytes;
    this.whole = new Segment(this, 0, this.length);
    zone.useCount++;
    this.finishOpening();
  }

  /** The memory itself, not a copy. It throws once the region is closed. */
  get bytes(): Uint8Array {
    if (this.view.length === 0) {
      this.checkOpen();
      throw invalidState("The region's buffer has been detached; close the region");
    }
    return this.view;
  }

  /** Returns a range to post (an `ibv_sge`), by default all that follows `offset`. */
  segment(offset = 0, length = restOf(this.length, offset)): Segment {
    this.checkOpen();
    return this.whole.slice(offset, length);
  }

  /**
   * Returns a range for a peer to use, with the region's `rkey`. That key grants access to the
   * whole region. To grant only a part, bind a `RemoteMemoryRegion`.
   */
  remote(offset = 0, length = restOf(this.length, offset)): RemoteSegment {
    this.checkOpen();
    checkRange(offset, length, this.length);
    if (this.access.length === 0) {
      const message = "The region is closed to peers; make it with access: ['remote-read'] or more";
      throw new DatError('DAT_PRIVILEGES_VIOLATION', message);
    }
    const { remoteAddress, remoteKey } = this.registration;
    return RemoteSegment.from({ address: remoteAddress + offset, length, key: remoteKey >>> 0 });
  }

  /**
   * Orders this thread's use of a range against a peer's reads and writes of it:
   * `dat_lmr_sync_rdma_read`, `dat_lmr_sync_rdma_write`. Linux keeps memory coherent, so this is
   * only a memory barrier. It is needed when a flag in memory, and not a completion, signals that
   * data is ready.
   */
  sync(offset = 0, length = restOf(this.length, offset)): void {
    this.checkOpen();
    checkRange(offset, length, this.length);
    Atomics.add(fence, 0, 1);
    // On arm64 the add alone lets a later plain load pass it.
    Atomics.load(fence, 0);
  }

  /**
   * `dat_lmr_free`, `ibv_dereg_mr`. It throws while an operation or a remote region uses the
   * memory.
   */
  override close(): void {
    try {
      super.close();
    } catch (error) {
      // If a timeout left the region in use and a `finally` block closes it, this error replaces
      // the timeout, so it is marked as a peer error too. If the application does not handle it,
      // the connection is broken, which flushes the work, and the close is tried again.
      const { timeout } = this;
      if (timeout?.work.isInFlight !== true || timeout.work.sequence !== timeout.sequence)
        throw error;
      throw markPeerError(error as DatError, () => {
        handlePeerError(timeout.error);
        if (this.usedBy() === undefined) this.close();
      });
    }
  }

  /** @internal */
  protected override usedBy(): string | undefined {
    if (this.boundWindows > 0) return 'a remote region; unbind or close that first';
    if (this.operations === 0) return undefined;
    return 'posted operations; wait for them, or close their endpoint to flush them';
  }

  /** @internal */
  override detach(): void {
    if (this.isRegistered) this.registration.close();
    this.isRegistered = false;
  }

  /** @internal */
  protected override release(): void {
    this.view = NO_BYTES;
    this.backing.release();
    this.zone.useCount--;
    super.release();
  }
}

function register(zone: ProtectionZone, backing: Backing, options: RegionOptions): Registration {
  const { access = [] } = options;
  const readOnly = checkBoolean('readOnly', options.readOnly ?? false);
  const zeroBased = checkBoolean('zeroBased', options.zeroBased ?? false);
  const relaxedOrdering = checkBoolean('relaxedOrdering', options.relaxedOrdering ?? false);
  const { attributes } = zone.adapter;
  const bits = accessBits(access, readOnly) | (readOnly ? 0 : Access.localWrite);
  if (zeroBased && !attributes.zeroBasedRegions) {
    throw unsupported(attributes.name, 'zero-based regions', 'zeroBasedRegions');
  }
  if (!isMainThread && attributes.directMemoryAccess && !readOnly && backing.diesWithThread) {
    throw new DatError(
      'DAT_MODEL_NOT_SUPPORTED',
      `Terminating this worker would free memory that ${attributes.name} still writes; ` +
        'use allocate() or a SharedArrayBuffer',
    );
  }
  return zone.domain.register(backing.memory, {
    access: bits,
    zeroBased,
    ...(relaxedOrdering && { relaxedOrdering }),
  });
}
