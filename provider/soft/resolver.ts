/**
 * `rdma_resolve_addr` and `rdma_resolve_route` for `soft`, which consults the kernel's routing
 * table.
 */
import { openDatagramSocket } from '../../ffi/libc/datagram-socket.js';
import { familyOf } from '../../ffi/libc/socket-address.js';
import { setTypeOfService } from '../../ffi/libc/socket-options.js';
import {
  bindSocket,
  localAddressOf,
  remoteAddressOf,
  startConnect,
} from '../../ffi/libc/socket.js';
import { closeDescriptor } from '../../ffi/ownership.js';
import { unreachableBecause } from '../../support/connection-end.js';
import type { DialParameters } from '../../support/connection-options.js';
import { isMulticast } from '../../support/ip.js';
import type { SocketAddress } from '../attributes.js';
import type { Outcome, ResolvedRoute, Resolver, RouteOptions, ServiceInfo } from '../routes.js';
import { type HeldPort, holdPort } from '../sockets/held-port.js';
import type { SoftDevice } from './device.js';
import { defaultSource } from './source.js';
import { Lookup } from './udp/lookup.js';

export class SoftResolver implements Resolver {
  readonly local: SocketAddress | undefined;
  private readonly address: string | undefined;
  private held: HeldPort | undefined;
  /** The bound UDP socket. Only the UDP port space has one. */
  private socket: number | undefined;
  private route: ResolvedRoute | undefined;
  private typeOfService: number | undefined;
  private pendingLookup: Lookup | undefined;

  constructor(
    private readonly device: SoftDevice,
    { portSpace, localAddress, localPort }: RouteOptions,
  ) {
    this.address = localAddress;
    if (localAddress === undefined && localPort === undefined) return;
    const wanted = { address: localAddress ?? device.attributes.address, port: localPort ?? 0 };
    // With no port to reserve, binding only checks that the address is this host's.
    if (localPort === undefined) holdPort(wanted).close();
    else if (portSpace === 'udp') this.local = localAddressOf(this.bind(wanted));
    else this.local = (this.held = holdPort(wanted)).local;
  }

  resolveAddress(remote: SocketAddress, outcome: Outcome<ResolvedRoute>): void {
    try {
      if (this.device.outage !== undefined) throw new Error(this.device.outage);
      this.route = this.findRoute(remote);
      outcome.succeeded(this.route);
    } catch (cause) {
      outcome.failed(unreachableBecause(cause));
    }
  }

  resolveRoute(typeOfService: number | undefined, outcome: Outcome<ResolvedRoute>): void {
    const { outage } = this.device;
    this.typeOfService = typeOfService;
    if (outage === undefined) outcome.succeeded(this.route as ResolvedRoute);
    else outcome.failed({ reason: 'unreachable', detail: outage });
  }

  lookup(privateData: Uint8Array, outcome: Outcome<ServiceInfo>): void {
    const { local, remote } = this.route as ResolvedRoute;
    const { typeOfService } = this;
    try {
      if (this.device.outage !== undefined) throw new Error(this.device.outage);
      const socket = this.socket ?? this.bind(local);
      if (typeOfService !== undefined) {
        setTypeOfService(socket, familyOf(remote.address), typeOfService);
      }
      this.pendingLookup = new Lookup(
        this.device.descriptors,
        socket,
        remote,
        privateData,
        outcome,
      );
    } catch (cause) {
      outcome.failed(unreachableBecause(cause));
    }
  }

  /** Releases the port, and returns the parameters with which a connection follows this route. */
  handOver(): DialParameters {
    const { typeOfService } = this;
    this.close();
    if ((this.local ?? this.address) === undefined) return { typeOfService };
    const { address, port } = (this.route as ResolvedRoute).local;
    return { typeOfService, localAddress: address, localPort: port };
  }

  close(): void {
    this.pendingLookup?.close();
    this.held?.close();
    if (this.socket !== undefined) this.device.descriptors.release(this.socket);
    this.socket = undefined;
  }

  private bind(local: SocketAddress): number {
    const family = familyOf(local.address);
    return (this.socket = openDatagramSocket(family, (socket) => bindSocket(socket, local)));
  }

  /** Finds the source address and the route by connecting a UDP socket, which sends nothing. */
  private findRoute(remote: SocketAddress): ResolvedRoute {
    const given = this.local?.address ?? this.address;
    const port = this.local?.port ?? 0;
    // A multicast group uses the interface of the local address, whatever the routing table would
    // choose.
    if (isMulticast(remote.address)) {
      return { local: { address: given ?? this.device.attributes.address, port }, remote };
    }
    const source = given ?? defaultSource(this.device.options, remote.address);
    const probe = openDatagramSocket(familyOf(source ?? remote.address), (socket) => {
      if (source !== undefined) bindSocket(socket, { address: source, port: 0 });
      startConnect(socket, remote);
    });
    const local = { address: localAddressOf(probe).address, port };
    const route = { local, remote: remoteAddressOf(probe) };
    closeDescriptor(probe);
    return route;
  }
}
