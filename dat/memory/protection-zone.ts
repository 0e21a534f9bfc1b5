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

/** Endpoints can reach only the regions of their own zone: DAT's PZ, a verbs protection domain. */
export class ProtectionZone extends AdapterResource {
  /** @internal */
  readonly domain: Domain;
  /** @internal Open regions, endpoints, address handles and shared queues. */
  members = 0;
  private attached = true;

  /** @internal */
  constructor(adapter: InterfaceAdapter) {
    super('protection-zone', adapter);
    this.domain = adapter.device.createDomain();
    this.announce();
  }

  /** New zeroed, page-aligned memory. Closing the region frees it. */
  allocate(size: number, options: RegionOptions = {}): LocalMemoryRegion {
    options = readRegionOptions(options);
    this.checkUsable();
    return new LocalMemoryRegion(this, allocateBacking(this.adapter.device, size), options);
  }

  /**
   * The same pages for every process of this user that gives the same cookie: 40 bytes, or a
   * string. The first one makes them, and they are freed with the last.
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
   * Opens existing memory to the adapter, without a copy. Its buffer cannot be transferred from
   * then on. Given a region, it makes another over the same memory, with keys of its own.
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
   * guarantees that the zone is open, and that no user sees the memory until the region has closed.
   */
  registerPrivate(bytes: Uint8Array): LocalMemoryRegion {
    const backing = new Backing({ address: addressOf(bytes), length: bytes.length, bytes });
    return new LocalMemoryRegion(this, backing, {});
  }

  createEndpoint(options: EndpointOptions = {}): Endpoint {
    options = readEndpointOptions(options);
    this.checkUsable();
    return new Endpoint(this, options);
  }

  createDatagramEndpoint(options: DatagramEndpointOptions = {}): DatagramEndpoint {
    options = readDatagramOptions(options);
    this.checkUsable();
    return new DatagramEndpoint(this, options);
  }

  /** `peer` is a datagram's sender, a lookup's answer or, except on InfiniBand, an endpoint's `local`. */
  createAddressHandle(peer: DatagramPeer): AddressHandle {
    peer = readPeer(peer);
    this.checkUsable();
    return new AddressHandle(this, peer);
  }

  createRemoteRegion(options: RemoteRegionOptions = {}): RemoteMemoryRegion {
    options = readOptions('a remote region', options, ['endpoint']);
    this.checkUsable();
    return new RemoteMemoryRegion(this, options);
  }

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
    if (this.members === 0) return undefined;
    return `${this.members} regions, endpoints or shared queues; close them, or the adapter`;
  }

  /** @internal */
  override detach(): void {
    if (this.attached) this.domain.close();
    this.attached = false;
  }
}
