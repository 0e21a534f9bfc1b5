import { inspect, type InspectOptions } from 'node:util';
import { DatError, type LocalMemoryRegion, type RemoteAccess } from '../../dat/index.js';
import { checkBoolean, invalidParameter } from '../../support/arguments.js';
import { printState } from '../../support/print-state.js';
import type { Host } from './host.js';
import { cookieOf } from './operation.js';
import { tunables } from './tunables.js';

export interface RegisterOptions {
  /** What a peer that has the region's RDMA cookie may do. By default, only read. */
  readonly access?: readonly RemoteAccess[];
  /**
   * `RDS_RDMA_USE_ONCE`: the region closes after a peer's first operation. Others that are already
   * in flight may succeed.
   */
  readonly useOnce?: boolean;
}

/**
 * Memory that peers can access with an RDMA cookie (its rkey and address): Linux's `rds_mr`, over
 * `ibv_reg_mr`. The region closes with its socket, and when the device is lost.
 */
export class Region implements Disposable {
  /**
   * `rds_rdma_cookie_t`: the rkey in the low 32 bits, and the address of the first byte above them.
   */
  readonly cookie: bigint;
  readonly length: number;
  readonly useOnce: boolean;
  private readonly registration: LocalMemoryRegion;
  private readonly key: number;

  /** @internal `options` is a plain copy. */
  constructor(
    private readonly host: Host,
    /** @internal The port of its socket. */
    readonly port: number,
    memory: ArrayBufferView | ArrayBufferLike,
    options: RegisterOptions,
  ) {
    const { device, regions } = host;
    if (device === undefined) {
      const message = `The device ${host.adapterName} has gone; register again when it is back`;
      throw new DatError('DAT_INVALID_STATE', message);
    }
    if (regions.size >= tunables.maxRegions) {
      const message = `${regions.size} regions are open, which is maxRegions; close some first`;
      throw new DatError('DAT_INSUFFICIENT_RESOURCES', message);
    }
    const { access = ['remote-read'], useOnce = false } = options;
    this.useOnce = checkBoolean('useOnce', useOnce);
    if (!Array.isArray(access) || access.length === 0) {
      throw invalidParameter('access', 'a list of what peers may do', access);
    }
    const readOnly = access.every((right) => right === 'remote-read');
    // Linux's cookie has only 32 bits for the address, so regions are zero-based where possible.
    // Adapters without zero-based regions never have Linux as a peer, and send a longer cookie.
    const zeroBased = device.adapter.attributes.zeroBasedRegions;
    this.registration = device.registrations.evictingIfNeeded(() =>
      device.zone.register(memory, { access, readOnly, zeroBased }),
    );
    const remote = this.registration.remote();
    this.cookie = cookieOf(remote);
    this.key = remote.key;
    this.length = remote.length;
    regions.set(this.key, this);
  }

  get isOpen(): boolean {
    return this.registration.isOpen;
  }

  /** Revokes the cookie at once, like `RDS_FREE_MR`. The memory's contents do not change. */
  close(): void {
    const { regions } = this.host;
    this.registration.close();
    // After an earlier close, the key may belong to a newer region.
    if (regions.get(this.key) === this) regions.delete(this.key);
  }

  [Symbol.dispose](): void {
    this.close();
  }

  /** @internal */
  [inspect.custom](_depth: number, options: InspectOptions): string {
    const { cookie, length, useOnce, isOpen } = this;
    return printState(this, { cookie, length, useOnce, isOpen }, options);
  }
}
