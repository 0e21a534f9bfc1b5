/** The optional part of the provider contract that resolves a peer's address and route. */
import type { ConnectionEnd } from '../support/connection-end.js';
import type { SocketAddress } from './attributes.js';
import type { DatagramPeer } from './datagrams.js';

/** Ports for connections and ports for datagram services are independent, as TCP's and UDP's are. */
export type PortSpace = 'tcp' | 'udp';

/** An InfiniBand or RoCE path record. */
export interface PathInfo {
  /** The most payload bytes in a packet. */
  readonly mtu: number;
  readonly trafficClass: number;
  readonly hopLimit: number;
  readonly flowLabel: number;
  readonly serviceLevel: number;
  /** Both LIDs are 0 on RoCE. */
  readonly sourceLid: number;
  readonly destinationLid: number;
  /** The milliseconds for which a packet may be on its way. */
  readonly packetLifetime: number;
}

/** The details of a route that only InfiniBand and RoCE have. GIDs are written as IP addresses. */
export interface FabricInfo {
  readonly sourceGid?: string;
  readonly destinationGid?: string;
  /** The P_Key. Like `path`, it is absent until the route has been resolved. */
  readonly partitionKey?: number;
  readonly path?: PathInfo;
}

export interface ResolvedRoute extends FabricInfo {
  /** The source address. Its port is 0 if the adapter picks one only on connecting. */
  readonly local: SocketAddress;
  readonly remote: SocketAddress;
}

/**
 * Callbacks for the result of an asynchronous step, such as resolving an address. Like the
 * `…Events` interfaces, they may be called at any moment.
 */
export interface Outcome<Value> {
  succeeded(value: Value): void;
  failed(end: ConnectionEnd): void;
}

/** What a datagram service answered to a lookup. */
export interface ServiceInfo {
  readonly peer: DatagramPeer;
  readonly privateData: Uint8Array;
}

export interface RouteOptions {
  /** `'tcp'`, the default, for connections; `'udp'` for datagram services. */
  readonly portSpace?: PortSpace;
  /** The adapter's IP address to start from. By default, the one that suits the peer. */
  readonly localAddress?: string;
  /** Binds the route to this port at once, so that nothing else can take it. 0 picks a free one. */
  readonly localPort?: number;
}

/**
 * An `rdma_cm_id` before it connects. Its steps are called in order, one at a time and at most once
 * each. They throw nothing.
 */
export interface Resolver {
  /** The address and port, if `RouteOptions.localPort` bound it. */
  readonly local: SocketAddress | undefined;
  /** `rdma_resolve_addr`. The address is numeric. */
  resolveAddress(remote: SocketAddress, outcome: Outcome<ResolvedRoute>): void;
  /** `rdma_resolve_route`. */
  resolveRoute(typeOfService: number | undefined, outcome: Outcome<ResolvedRoute>): void;
  /** Asks a remote datagram service for its queue pair (SIDR). Only for a device with datagrams. */
  lookup?(privateData: Uint8Array, outcome: Outcome<ServiceInfo>): void;
  /**
   * Releases the id; no outcome is reported afterwards. It is called even if `QueuePair.connect`
   * has taken over the route.
   */
  close(): void;
}
