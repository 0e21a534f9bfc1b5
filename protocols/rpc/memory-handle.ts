/**
 * The owner's side of remote memory. The memory is registered on each connection that it is sent over,
 * in that channel's own zone. An access after the deregistration would break the connection, so the
 * holder is asked first:
 *
 *     owner                                holder
 *       | -- Grant, before each value -->   |
 *       | -- Revoke --------------------->  |  stops its reads and writes, and waits for them
 *       | <------ Release: count of grants  |  also once it has no more use for the handle
 *       deregisters
 */
import { inspect, type InspectOptions, types } from 'node:util';
import { Deadline } from '../../runtime/deadline.js';
import { Pending } from '../../runtime/pending.js';
import { checkView } from '../../support/arguments.js';
import { printState } from '../../support/print-state.js';
import {
  type Channel,
  DatError,
  type ExposedMemory,
  type ExposeOptions,
  type MemoryAccess,
} from '../channel/index.js';
import { checkAccess } from '../common/memory-access.js';
import type { FrameWriter } from './frame-writer.js';
import { HEADER_SIZE, Kind, protocolError, setHeader } from './wire.js';

/** How many handles one side may hold on a connection. */
export const MAX_HANDLES = 1 << 14;
/** How long a holder has to answer a Revoke, before the memory is deregistered regardless. */
export const REVOKE_GRACE_MS = 2000;

/**
 * A Grant's flags are the access bits, or 0 for a handle that has been revoked.
 *
 *     8         16       24    28
 *     | address | length | key |
 */
export const enum GrantLayout {
  address = 8,
  length = 16,
  key = 24,
  size = 28,
}

export const ACCESS_BITS: Readonly<Record<MemoryAccess, number>> = { read: 1, write: 2 };

/** Memory that can be sent anywhere in a value. It arrives as a `RemoteMemory`. */
export class MemoryHandle implements AsyncDisposable {
  readonly byteLength: number;
  readonly access: readonly MemoryAccess[];
  /** @internal It is `undefined` once the handle has been revoked. */
  memory: ArrayBufferView | undefined;
  /** @internal */
  readonly grants = new Set<Grant>();
  private revoked: Pending<void> | undefined = undefined;

  /** @internal */
  constructor(memory: ArrayBufferView, access: readonly MemoryAccess[]) {
    this.memory = memory;
    this.byteLength = memory.byteLength;
    this.access = Object.freeze([...new Set(access)]);
  }

  /** Without a tag, the codec might copy this as an ordinary object. */
  readonly [Symbol.toStringTag] = 'MemoryHandle';

  /** Resolves once no peer can reach the memory. A peer that does not answer delays it by 2 s. */
  revoke(): Promise<void> {
    if (this.revoked !== undefined) return this.revoked.promise;
    this.revoked = new Pending();
    this.memory = undefined;
    if (this.grants.size === 0) this.revoked.resolve();
    for (const grant of this.grants) grant.revoke();
    return this.revoked.promise;
  }

  /** Calls `revoke()`. */
  [Symbol.asyncDispose](): Promise<void> {
    return this.revoke();
  }

  /** @internal */
  [inspect.custom](_depth: number, options: InspectOptions): string {
    const { byteLength, access } = this;
    return printState(this, { byteLength, access }, options);
  }

  /** @internal */
  onGrantClosed(grant: Grant): void {
    this.grants.delete(grant);
    if (this.grants.size === 0) this.revoked?.resolve();
  }
}

/**
 * Returns a handle to memory, with which the peers that you send it to can read or write that memory by
 * RDMA. Once it has been sent, the `ArrayBuffer` can never again be transferred.
 */
export function expose(
  memory: ArrayBufferView | ArrayBufferLike,
  options: ExposeOptions = {},
): MemoryHandle {
  const access = checkAccess(options);
  const view = types.isAnyArrayBuffer(memory) ? new Uint8Array(memory) : memory;
  return new MemoryHandle(checkView('memory', view), access);
}

/** One handle on one connection. */
class Grant {
  /** The Grant frames that the holder has not released. */
  count = 0;
  private deadline: Deadline | undefined = undefined;

  /** Empty memory needs no registration. */
  constructor(
    private readonly table: GrantTable,
    readonly number: number,
    readonly handle: MemoryHandle,
    readonly exposed: ExposedMemory | undefined,
  ) {
    handle.grants.add(this);
  }

  revoke(): void {
    this.table.writer.sendControl(Kind.revoke, 0, this.number);
    this.deadline = Deadline.after(REVOKE_GRACE_MS, () => this.close());
  }

  close(): void {
    this.deadline?.cancel();
    this.exposed?.close();
    this.table.delete(this);
    this.handle.onGrantClosed(this);
  }
}

const frame = new Uint8Array(GrantLayout.size);
const frameView = new DataView(frame.buffer);

/** The handles that this side has sent over one connection. */
export class GrantTable {
  private readonly byHandle = new Map<MemoryHandle, Grant>();
  private readonly byNumber = new Map<number, Grant>();
  private lastNumber = 0;

  constructor(
    private readonly channel: Channel,
    readonly writer: FrameWriter,
  ) {}

  /** Sends a Grant for each handle of the value that follows. If it throws, it has sent none. */
  send(handles: readonly MemoryHandle[]): void {
    if (handles.length > MAX_HANDLES) throw tooManyHandles();
    const grants = [];
    try {
      for (const handle of handles) grants.push(handle.memory && this.open(handle, handle.memory));
    } catch (error) {
      for (const grant of grants) if (grant?.count === 0) grant.close();
      throw error;
    }
    for (const [i, grant] of grants.entries()) {
      const { access, byteLength } = handles[i];
      const bits = grant ? access.reduce((all, right) => all | ACCESS_BITS[right], 0) : 0;
      setHeader(frame, Kind.grant, bits, 0, grant?.number ?? 0);
      frameView.setBigUint64(GrantLayout.address, grant?.exposed?.remote.address ?? 0n, true);
      frameView.setBigUint64(GrantLayout.length, BigInt(byteLength), true);
      frameView.setUint32(GrantLayout.key, grant?.exposed?.remote.key ?? 0, true);
      if (grant) grant.count++;
      this.writer.send(frame);
    }
  }

  /** A Release may cross a new Grant, which keeps the memory open. */
  onRelease(number: number, release: DataView): void {
    const grant = this.byNumber.get(number);
    if (grant === undefined) return;
    grant.count -= Number(release.getBigUint64(HEADER_SIZE, true));
    if (grant.count < 0) throw protocolError('back more grants than it had');
    if (grant.count === 0) grant.close();
  }

  delete({ handle, number }: Grant): void {
    this.byHandle.delete(handle);
    this.byNumber.delete(number);
  }

  close(): void {
    for (const grant of this.byNumber.values()) grant.close();
  }

  private open(handle: MemoryHandle, memory: ArrayBufferView): Grant {
    const known = this.byHandle.get(handle);
    if (known !== undefined) return known;
    if (this.byNumber.size >= MAX_HANDLES) throw tooManyHandles();
    const { access, byteLength } = handle;
    const exposed = byteLength > 0 ? this.channel.expose(memory, { access }) : undefined;
    do this.lastNumber = (this.lastNumber + 1) | 0;
    while (this.byNumber.has(this.lastNumber));
    const grant = new Grant(this, this.lastNumber, handle, exposed);
    this.byHandle.set(handle, grant);
    this.byNumber.set(grant.number, grant);
    return grant;
  }
}

function tooManyHandles(): DatError {
  const message = `A peer may hold at most ${MAX_HANDLES} handles`;
  return new DatError('DAT_INSUFFICIENT_RESOURCES', `${message}; reuse, release or revoke them`);
}
