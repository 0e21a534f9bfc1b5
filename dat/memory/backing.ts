/** The memory behind local regions: where it comes from, and when it is given back. */
import { constants } from 'node:buffer';
import { createHash } from 'node:crypto';
import { types } from 'node:util';
import { SharedPages } from '../../ffi/memory/shared-pages.js';
import { addressOf } from '../../ffi/native.js';
import type { Device } from '../../provider/contract.js';
import type { Memory } from '../../provider/work.js';
import { bytesOf, checkInteger, invalidParameter, isGone } from '../../support/arguments.js';
import { DatError, toDatError } from '../../support/errors.js';
import { forbidTransfer } from '../../support/forbid-transfer.js';

const COOKIE_SIZE = 40;

/** Memory of ours, freed when the last region over any part of it closes. */
class Lease {
  holders = 0;
  freed = false;

  constructor(
    buffer: ArrayBufferLike,
    private readonly free: () => void,
  ) {
    leases.set(buffer, this);
  }

  drop(): void {
    if (--this.holders > 0) return;
    this.freed = true;
    this.free();
  }
}

const leases = new WeakMap<ArrayBufferLike, Lease>();

/** One region's claim on its memory. */
export class Backing {
  readonly memory: Memory;
  private readonly lease: Lease | undefined;

  constructor(memory: Memory) {
    this.memory = memory;
    this.lease = leases.get(memory.bytes.buffer);
    if (this.lease?.freed) {
      throw new DatError('DAT_INVALID_HANDLE', 'That memory belonged to a region that is closed');
    }
    if (this.lease !== undefined) this.lease.holders++;
  }

  /** Whether the memory is the user's, which no close frees. */
  get collectable(): boolean {
    return this.lease === undefined;
  }

  /** Whether the memory is freed when its thread is terminated. */
  get diesWithThread(): boolean {
    return this.lease === undefined && !types.isSharedArrayBuffer(this.memory.bytes.buffer);
  }

  release(): void {
    this.lease?.drop();
  }
}

function checkSize(size: number, device: Device): void {
  checkInteger('size', size, 1, Math.min(device.attributes.maxRegionSize, constants.MAX_LENGTH));
}

export function allocateBacking(device: Device, size: number): Backing {
  checkSize(size, device);
  try {
    const allocation = device.allocate(size);
    new Lease(allocation.bytes.buffer, () => allocation.release());
    return new Backing(allocation);
  } catch (error) {
    throw toDatError(`allocate ${size} bytes`, error);
  }
}

function cookieBytes(cookie: string | ArrayBufferView): Uint8Array {
  if (typeof cookie === 'string') {
    return createHash('sha512').update(cookie).digest().subarray(0, COOKIE_SIZE);
  }
  if (ArrayBuffer.isView(cookie) && !isGone(cookie) && cookie.byteLength === COOKIE_SIZE) {
    return bytesOf(cookie);
  }
  throw invalidParameter('cookie', `a string or exactly ${COOKIE_SIZE} bytes`, cookie);
}

export function sharedBacking(
  device: Device,
  cookie: string | ArrayBufferView,
  size: number,
): Backing {
  // Other users can see the name, so it must not give the cookie away.
  const key = createHash('sha256').update(cookieBytes(cookie)).digest('hex');
  checkSize(size, device);
  let shared: SharedPages;
  try {
    shared = new SharedPages(key, size);
  } catch (error) {
    throw toDatError(`share ${size} bytes`, error);
  }
  const { address, bytes } = shared.pages;
  if (bytes.length !== size) {
    shared.release();
    throw invalidParameter('size', `${bytes.length}, as this cookie's memory is already`, size);
  }
  new Lease(bytes.buffer, () => shared.release());
  return new Backing({ address, length: size, bytes });
}

export function userBacking(device: Device, memory: ArrayBufferView | ArrayBufferLike): Backing {
  const isView = ArrayBuffer.isView(memory);
  if (!isView && !types.isAnyArrayBuffer(memory)) {
    throw invalidParameter('memory', 'a typed array, a buffer or a local region', memory);
  }
  const buffer = isView ? memory.buffer : memory;
  if ('resizable' in buffer && buffer.resizable === true) {
    const message = 'A resizable ArrayBuffer could shrink under the adapter; use a fixed one';
    throw new DatError('DAT_INVALID_PARAMETER', message);
  }
  if (buffer.byteLength === 0 || memory.byteLength === 0) {
    throw new DatError('DAT_INVALID_PARAMETER', 'Empty or detached memory cannot be registered');
  }
  checkSize(memory.byteLength, device);
  const bytes = isView ? bytesOf(memory) : new Uint8Array(buffer, 0, buffer.byteLength);
  if (!types.isSharedArrayBuffer(buffer)) forbidTransfer(buffer);
  return new Backing({ address: addressOf(bytes), length: bytes.length, bytes });
}
