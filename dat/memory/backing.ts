/** The memory behind local regions: how it is obtained, and when it is freed. */
import { constants } from 'node:buffer';
import { createHash } from 'node:crypto';
import { types } from 'node:util';
import { SharedPages } from '../../ffi/memory/shared-pages.js';
import { addressOf } from '../../ffi/native.js';
import type { Device } from '../../provider/contract.js';
import type { Memory } from '../../provider/work.js';
import {
  bytesOf,
  checkInteger,
  invalidParameter,
  isGone,
  isResizable,
} from '../../support/arguments.js';
import { DatError, toDatError } from '../../support/errors.js';
import { forbidTransfer } from '../../support/forbid-transfer.js';

/**
 * The size of a `DAT_LMR_COOKIE`: the name under which processes map the same shared memory. It is
 * unrelated to an operation's cookie.
 */
const COOKIE_SIZE = 40;

/**
 * Memory that the library allocated. It is freed when the last region over any part of it closes.
 */
class OwnedMemory {
  refCount = 0;
  isFreed = false;

  constructor(
    buffer: ArrayBufferLike,
    private readonly free: () => void,
  ) {
    ownedMemory.set(buffer, this);
  }

  release(): void {
    if (--this.refCount > 0) return;
    this.isFreed = true;
    this.free();
  }
}

/**
 * Keyed by `ArrayBuffer`, so that a region over a view of allocated memory shares its reference
 * count.
 */
const ownedMemory = new WeakMap<ArrayBufferLike, OwnedMemory>();

/** One region's reference to its memory. */
export class Backing {
  readonly memory: Memory;
  private readonly owned: OwnedMemory | undefined;

  constructor(memory: Memory) {
    this.memory = memory;
    this.owned = ownedMemory.get(memory.bytes.buffer);
    if (this.owned?.isFreed) {
      throw new DatError('DAT_INVALID_HANDLE', 'That memory belonged to a region that is closed');
    }
    if (this.owned !== undefined) this.owned.refCount++;
  }

  /**
   * Whether the application allocated the memory. If so, the garbage collector frees it, and
   * closing a region does not.
   */
  get collectable(): boolean {
    return this.owned === undefined;
  }

  /** Whether the memory is freed when its thread is terminated. */
  get diesWithThread(): boolean {
    return this.owned === undefined && !types.isSharedArrayBuffer(this.memory.bytes.buffer);
  }

  release(): void {
    this.owned?.release();
  }
}

function checkSize(size: number, device: Device): void {
  checkInteger('size', size, 1, Math.min(device.attributes.maxRegionSize, constants.MAX_LENGTH));
}

export function allocateBacking(device: Device, size: number, isPrivate = false): Backing {
  checkSize(size, device);
  try {
    const allocation =
      (isPrivate ? device.allocatePrivate?.(size) : undefined) ?? device.allocate(size);
    // The constructor adds the object to `ownedMemory`, where `Backing` finds it.
    new OwnedMemory(allocation.bytes.buffer, () => allocation.release());
    return new Backing(allocation);
  } catch (error) {
    throw toDatError(`allocate ${size} bytes`, error);
  }
}

/** Returns the bytes of a `DAT_LMR_COOKIE`. A string is hashed to that size. */
function cookieBytes(cookie: string | ArrayBufferView): Uint8Array {
  if (typeof cookie === 'string') {
    return createHash('sha512').update(cookie).digest().subarray(0, COOKIE_SIZE);
  }
  if (ArrayBuffer.isView(cookie) && !isGone(cookie) && cookie.byteLength === COOKIE_SIZE) {
    return bytesOf(cookie);
  }
  throw invalidParameter('cookie', `a string or exactly ${COOKIE_SIZE} bytes`, cookie);
}

/** Maps the shared memory that `cookie` names, and creates it if it does not exist. */
export function sharedBacking(
  device: Device,
  cookie: string | ArrayBufferView,
  size: number,
): Backing {
  // Other users can see the name of the shared pages, so it is a hash and not the cookie itself.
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
  new OwnedMemory(bytes.buffer, () => shared.release());
  return new Backing({ address, length: size, bytes });
}

/** Checks memory that the application allocated, and makes its buffer untransferable. */
export function userBacking(device: Device, memory: ArrayBufferView | ArrayBufferLike): Backing {
  const isView = ArrayBuffer.isView(memory);
  if (!isView && !types.isAnyArrayBuffer(memory)) {
    throw invalidParameter('memory', 'a typed array, a buffer or a local region', memory);
  }
  const buffer = isView ? memory.buffer : memory;
  if (isResizable(buffer)) {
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
