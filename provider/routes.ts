/** The optional part of the provider contract that finds the way to a peer, step by step. */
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
  /** These two are 0 on RoCE. */
  readonly sourceLid: number;
  readonly destinationLid: number;
  /** The milliseconds for which a packet may be on its way. */
  readonly packetLifetime: number;
}

/** What only InfiniBand and RoCE have to say about a route. GIDs are written as IP addresses. */
export interface FabricInfo {
  readonly sourceGid?: string;
  readonly destinationGid?: string;
  /** These two are known once the route has been resolved. */
  readonly partitionKey?: number;
  readonly path?: PathInfo;
}

export interface ResolvedRoute extends FabricInfo {
  /** The port is 0 if the adapter picks it only on connecting. */
  readonly local: SocketAddress;
  readonly remote: SocketAddress;
}

/** Takes the result of a step. Like the `…Events` interfaces, it may be called at any moment. */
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
  /** With this the route is bound at once, and keeps the port from everyone else. 0 picks one. */
  readonly localPort?: number;
}

/** The steps come in order, one at a time and at most once each. They throw nothing. */
export interface Resolver {
  /** Where it was bound when it was made, if it was. */
  readonly local: SocketAddress | undefined;
  /** The address is numeric. */
  resolveAddress(remote: SocketAddress, outcome: Outcome<ResolvedRoute>): void;
  resolveRoute(typeOfService: number | undefined, outcome: Outcome<ResolvedRoute>): void;
  /** For a device that has datagrams: asks the UDP service at the other end where they go. */
  lookup?(privateData: Uint8Array, outcome: Outcome<ServiceInfo>): void;
  /** Reports nothing more. It is also called after `QueuePair.connect` has taken over. */
  close(): void;
}
