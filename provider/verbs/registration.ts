/** A memory region: an `ibv_mr`, and more of them where one cannot serve both local and remote use. */
import { pageSize, viewAt } from '../../ffi/memory/memory.js';
import { destroy, own } from '../../ffi/ownership.js';
import { ibvMr } from '../../ffi/rdma/verbs-structs.js';
import { Ibv, verbs } from '../../ffi/rdma/verbs.js';
import { toDatError } from '../../support/errors.js';
import { Errno, SystemError } from '../../support/system-error.js';
import type { AdapterAttributes } from '../attributes.js';
import type { RegisterOptions } from '../contract.js';
import { Access, type Memory, type Registration } from '../work.js';
import { created } from './calls.js';
import { attemptPinning } from './pinning.js';

export function accessFlags(access: number): number {
  return (
    (access & Access.localWrite ? Ibv.IBV_ACCESS_LOCAL_WRITE : 0) |
    (access & Access.remoteWrite ? Ibv.IBV_ACCESS_REMOTE_WRITE : 0) |
    (access & Access.remoteRead ? Ibv.IBV_ACCESS_REMOTE_READ : 0) |
    (access & Access.remoteAtomic ? Ibv.IBV_ACCESS_REMOTE_ATOMIC : 0)
  );
}

/** One `ibv_mr`. */
interface NativeRegion {
  readonly handle: number;
  readonly localKey: number;
  readonly remoteKey: number;
}

export class VerbsRegistration implements Registration {
  /** The `ibv_mr` that peers and windows use. */
  readonly handle: number;
  readonly localAddress: number;
  readonly localKey: number;
  readonly remoteAddress: number;
  readonly remoteKey: number;
  private readonly natives: NativeRegion[] = [];
  /** The flags that every `ibv_mr` of this region has. */
  private readonly localFlags: number;
  private sink: NativeRegion | undefined = undefined;

  constructor(
    attributes: AdapterAttributes,
    private readonly domain: number,
    readonly memory: Memory,
    { access, zeroBased, relaxedOrdering }: RegisterOptions,
  ) {
    const ordering = relaxedOrdering ? Ibv.IBV_ACCESS_RELAXED_ORDERING : 0;
    const binding = attributes.windows || attributes.endpointWindows ? Ibv.IBV_ACCESS_MW_BIND : 0;
    this.localFlags = accessFlags(access & Access.localWrite) | ordering;
    this.localAddress = memory.address;
    // The iova must have the same page offset as the address, so 0 is the start of the first page.
    this.remoteAddress = zeroBased ? memory.address % pageSize() : memory.address;
    const remote = this.add(this.remoteAddress, accessFlags(access) | binding);
    this.handle = remote.handle;
    this.remoteKey = remote.remoteKey;
    if (access & Access.remoteWrite && !zeroBased) this.sink = remote;
    try {
      // Drivers use a local address with the CPU: for inline data, and mlx5 for a short receive.
      this.localKey = (zeroBased ? this.add(memory.address, 0) : remote).localKey;
    } catch (error) {
      this.close();
      throw error;
    }
  }

  /**
   * Returns the key under which a read fills this region on iWARP, which places the response like an
   * RDMA write. That right goes to a second `ibv_mr`, so that the region's own key does not gain it.
   * If that cannot be pinned and `isOptional`, the region's own key serves.
   */
  sinkKey(isOptional = false): number {
    if (this.memory.bytes.length === 0) throw new Error("a read's buffer has been detached");
    try {
      this.sink ??= this.add(this.localAddress, Ibv.IBV_ACCESS_REMOTE_WRITE);
    } catch (error) {
      if (!isOptional) throw error;
      this.sink = this.natives[0];
    }
    return this.sink.localKey;
  }

  close(): void {
    for (let native; (native = this.natives.at(-1)) !== undefined; this.natives.pop()) {
      const result = Math.abs(destroy('registration', native.handle) as number);
      // After a device's removal or a driver reload, the kernel has freed everything and answers EIO.
      if (result === 0 || result === Errno.EIO) continue;
      // Peers can still reach the region, so the caller must not free its memory.
      own('registration', native.handle);
      throw toDatError('deregister memory', new SystemError('ibv_dereg_mr', result));
    }
  }

  private add(iova: number, flags: number): NativeRegion {
    const { address, length } = this.memory;
    const handle = attemptPinning(`register ${length} bytes`, () => {
      const region = verbs().ibv_reg_mr_iova2(
        this.domain,
        address,
        length,
        iova,
        flags | this.localFlags,
      );
      return created('registration', 'ibv_reg_mr', region);
    });
    const view = viewAt(handle, ibvMr.size);
    const native = {
      handle,
      localKey: view.getInt32(ibvMr.at.lkey, true),
      remoteKey: view.getInt32(ibvMr.at.rkey, true),
    };
    this.natives.push(native);
    return native;
  }
}
