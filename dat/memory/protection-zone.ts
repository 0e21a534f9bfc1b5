import { addressOf } from '../../ffi/native.js';
import type { Domain } from '../../provider/contract.js';
import type { DatagramPeer } from '../../provider/datagrams.js';
import { readOptions } from '../../support/arguments.js';
import type { InterfaceAdapter } from '../adapter/interface-adapter.js';
import { AdapterResource } from '../adapter/resource.js';
import { AddressHandle, readPeer } from '../datagram/address-handle.js';
import { DatagramEndpoint } from '../datagram/datagram-endpoint.js';
import { type DatagramEndpointOptions, readDatagramOptions } from '../datagram/datagram-queues.js';
import { type EndpointOptions, readEndpointOptions } from '../endpoint/endpoint-setup.js';
import { Endpoint } from '../endpoint/endpoint.js';
import {
  SharedReceiveQueue,
  type SharedReceiveQueueOptions,
} from '../endpoint/shared-receive-queue.js';
import { allocateBacking, Backing, sharedBacking, userBacking } from './backing.js';
import { LocalMemoryRegion, readRegionOptions, type RegionOptions } from './local-memory-region.js';
import { RemoteMemoryRegion, type RemoteRegionOptions } from './remote-memory-region.js';

/**
 * DAT's PZ, a verbs protection domain (`ibv_pd`). An endpoint can use only the regions of its own
 * zone. `close()` is `dat_pz_free` or `ibv_dealloc_pd`.
 */
export class ProtectionZone extends AdapterResource {
  /** @internal */
  readonly domain: Domain;
  /**
   * @internal How many regions, endpoints, address handles and shared queues are open in the zone.
   */
  useCount = 0;
  private isAttached = true;

  /** @internal */
  constructor(adapter: InterfaceAdapter) {
    super('protection-zone', adapter);
    this.domain = adapter.device.createDomain();
    this.finishOpening();
  }

  /**
   * Allocates zeroed, page-aligned memory and registers it: `dat_lmr_create`, `ibv_reg_mr`. Closing
   * the region frees the memory.
   */
  allocate(size: number, options: RegionOptions = {}): LocalMemoryRegion {
    options = readRegionOptions(options);
    this.checkUsable();
    return new LocalMemoryRegion(this, allocateBacking(this.adapter.device, size), options);
  }

  /**
   * Like `allocate`, but every process of this user that passes the same `cookie` maps the same
   * pages: `DAT_MEM_TYPE_SHARED_VIRTUAL`. `cookie` is the memory's name: a string, or the 40 bytes
   * of a `DAT_LMR_COOKIE`. The first region creates the pages, and closing the last frees them.
   */
  allocateShared(
    cookie: string | ArrayBufferView,
    size: number,
    options: RegionOptions = {},
  ): LocalMemoryRegion {
    options = readRegionOptions(options);
    this.checkUsable();
    return new LocalMemoryRegion(this, sharedBacking(this.adapter.device, cookie, size), options);
  }

  /**
   * Registers existing memory, without a copy: `dat_lmr_create`, `ibv_reg_mr`. From then on its
   * `ArrayBuffer` cannot be transferred, as by `postMessage`. Given a region, this makes a second
   * region over the same memory, with keys of its own: `DAT_MEM_TYPE_LMR`.
   */
  register(
    memory: ArrayBufferView | ArrayBufferLike | LocalMemoryRegion,
    options: RegionOptions = {},
  ): LocalMemoryRegion {
    options = readRegionOptions(options);
    this.checkUsable();
    if (memory instanceof LocalMemoryRegion) {
      memory.checkOpen();
      return new LocalMemoryRegion(this, new Backing(memory.backing.memory), options);
    }
    return new LocalMemoryRegion(this, userBacking(this.adapter.device, memory), options);
  }

  /**
   * @internal Like `register`, but the buffer can still be transferred afterwards. The caller
   * guarantees that the zone is open and, unless the region is `readOnly`, that no user sees the
   * memory until the region has closed.
   */
  registerPrivate(bytes: Uint8Array, options: RegionOptions = {}): LocalMemoryRegion {
    this.adapter.checkUsable();
    const backing = new Backing({ address: addressOf(bytes), length: bytes.length, bytes });
    return new LocalMemoryRegion(this, backing, options);
  }

  /** `dat_ep_create` or `dat_ep_create_with_srq`; `ibv_create_qp` with `IBV_QPT_RC`. */
  createEndpoint(options: EndpointOptions = {}): Endpoint {
    options = readEndpointOptions(options);
    this.checkUsable();
    return new Endpoint(this, options);
  }

  /** `ibv_create_qp` with `IBV_QPT_UD`. */
  createDatagramEndpoint(options: DatagramEndpointOptions = {}): DatagramEndpoint {
    options = readDatagramOptions(options);
    this.checkUsable();
    return new DatagramEndpoint(this, options);
  }

  /**
   * `ibv_create_ah`. `peer` is a datagram's `sender`, a lookup's answer or, except on InfiniBand, a
   * datagram endpoint's `local`.
   */
  createAddressHandle(peer: DatagramPeer): AddressHandle {
    peer = readPeer(peer);
    this.checkUsable();
    return new AddressHandle(this, peer);
  }

  /** `dat_rmr_create`, or with `endpoint` `dat_rmr_create_for_ep`; `ibv_alloc_mw`. */
  createRemoteRegion(options: RemoteRegionOptions = {}): RemoteMemoryRegion {
    options = readOptions('a remote region', options, ['endpoint']);
    this.checkUsable();
    return new RemoteMemoryRegion(this, options);
  }

  /** `dat_srq_create`, `ibv_create_srq`. */
  createSharedReceiveQueue(options: SharedReceiveQueueOptions = {}): SharedReceiveQueue {
    options = readOptions('a shared queue', options, [
      'maxReceives',
      'maxSegments',
      'lowWatermark',
    ]);
    this.checkUsable();
    return new SharedReceiveQueue(this, options);
  }

  private checkUsable(): void {
    this.checkOpen();
    this.adapter.checkUsable();
  }

  /** @internal */
  protected override usedBy(): string | undefined {
    if (this.useCount === 0) return undefined;
    return `${this.useCount} regions, endpoints, address handles or shared queues; close them, or the adapter`;
  }

  /** @internal */
  override detach(): void {
    if (this.isAttached) this.domain.close();
    this.isAttached = false;
  }
}
