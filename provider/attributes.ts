/** Descriptions of adapters and their ports, limits and capabilities. */

export interface SocketAddress {
  /** A numeric IPv4 or IPv6 address. */
  readonly address: string;
  readonly port: number;
}

/** What carries a connection's bytes. `'other'` is for a provider that is not built in. */
export type Link = 'infiniband' | 'roce' | 'iwarp' | 'tcp' | 'shm' | 'other';

/** What sets up an RDMA device's connections: the kernel's rdma_cm, or an exchange over TCP. */
export type ConnectionManagerName = 'rdma-cm' | 'socket';

/** An entry of a port's GID table. */
export interface GidInfo {
  readonly index: number;
  /** Its 16 bytes, written as an IPv6 address. */
  readonly gid: string;
  readonly type: 'infiniband' | 'roce-v1' | 'roce-v2';
}

export interface PortInfo {
  /** The port's number (`port_num`), from 1. */
  readonly number: number;
  readonly state: 'down' | 'initializing' | 'armed' | 'active';
  /** The network interface that gives the port its addresses, if there is one. */
  readonly interface?: string;
  /** The active MTU in bytes. */
  readonly mtu?: number;
  /** IP addresses, the best first: IPv4, then routable IPv6, then link-local. */
  readonly addresses: readonly string[];
  /** Like the fields below, it is absent on the software device. */
  readonly linkLayer?: 'infiniband' | 'ethernet';
  /** The link's rate in gigabits a second, if the driver reports one. */
  readonly rate?: number;
  /** The port's base LID; only on InfiniBand. */
  readonly lid?: number;
  /** The entries of the GID table that are in use; none on iWARP. */
  readonly gids?: readonly GidInfo[];
}

/** An adapter that exists, whether or not it can be opened. */
export interface AdapterInfo {
  readonly name: string;
  readonly provider: string;
  readonly transport: 'infiniband' | 'roce' | 'iwarp' | 'software';
  /** The node GUID, as `0x` and 16 hex digits. */
  readonly guid?: string;
  /** The firmware's version, if the device has one. */
  readonly firmware?: string;
  readonly ports: readonly PortInfo[];
  /** Why the adapter cannot be used now, with the remedy; absent if it is usable. */
  readonly problem?: string;
  /**
   * @internal Whether the adapter runs on the host's sockets, and so can bind any of the host's
   * addresses or a wildcard, whatever its ports list. The property is not enumerable, so that JSON
   * and copies leave it out.
   */
  readonly bindsAnyAddress?: boolean;
}

/** The limits of an adapter's unreliable datagrams. */
export interface DatagramAttributes {
  /** The longest payload in bytes. On an RDMA device it is the port's MTU. */
  readonly maxSize: number;
  readonly maxSegments: number;
  /** The most private data in a service lookup, in its reply, and in its rejection. */
  readonly maxPrivateData: AdapterAttributes['maxPrivateData'];
}

/** The limits and behaviour of an open adapter: `dat_ia_query`, `ibv_query_device`. */
export interface AdapterAttributes extends Pick<AdapterInfo, 'name' | 'provider' | 'transport'> {
  /** The local IP address that the adapter was opened on. */
  readonly address: string;
  /** The device port (`port_num`) that the adapter was opened on. */
  readonly devicePort: number;
  /** Absent on the software device. */
  readonly connectionManager?: ConnectionManagerName;

  /** The deepest request or receive queue of an endpoint. */
  readonly maxQueueDepth: number;
  /** Present if a receive queue can be deeper than `maxQueueDepth`: how deep. */
  readonly maxReceiveQueueDepth?: number;
  /** The deepest shared receive queue; 0 if there are none. */
  readonly maxSharedQueueDepth: number;
  readonly maxDispatcherCapacity: number;
  /** The most segments in a send, a receive or an RDMA write. */
  readonly maxSegments: number;
  /** The most segments in an RDMA read. */
  readonly maxReadSegments: number;
  /** The most reads and atomics that an endpoint can serve at once (`responder_resources`). */
  readonly maxReadsIn: number;
  /** The most reads and atomics that an endpoint can issue at once (`initiator_depth`). */
  readonly maxReadsOut: number;
  /** The longest message, in bytes. */
  readonly maxMessageSize: number;
  /** The largest memory region, in bytes. */
  readonly maxRegionSize: number;
  readonly maxPrivateData: {
    readonly connect: number;
    readonly accept: number;
    readonly reject: number;
  };

  /** Whether private data arrives with zeros added up to the limit, so that its length is lost. */
  readonly padsPrivateData: boolean;
  /**
   * Whether a completed send or write has been placed in the peer's memory. If not, completion
   * means only that the buffer can be reused. An endpoint reports what holds for its own peer.
   */
  readonly placesOnCompletion: boolean;
  /**
   * Whether a send waits for the peer to post a receive (RNR retry). If not, a send that finds no
   * receive breaks the connection. An endpoint reports what holds for its own peer.
   */
  readonly sendWaitsForReceive: boolean;
  /** Whether reads, writes and atomics can stall while the target's thread is busy. */
  readonly needsTargetProgress: boolean;
  /** Whether the device reaches memory by itself, without this thread's help. */
  readonly directMemoryAccess: boolean;

  readonly immediateData: boolean;
  readonly atomics: boolean;
  readonly solicitedNotification: boolean;
  readonly zeroBasedRegions: boolean;
  /** Whether there are memory windows (remote regions) that serve a whole protection zone. */
  readonly windows: boolean;
  /** Whether there are memory windows that serve only the endpoint that binds them (type 2). */
  readonly endpointWindows: boolean;
  /** Present if a window cannot cover the largest region: the most bytes that it can. */
  readonly maxWindowSize?: number;
  /** Whether a window's bounds are checked. If not, its key opens the whole local region. */
  readonly enforcesWindowBounds: boolean;
  /** Whether a shared receive queue can grow after it has been made. */
  readonly growsSharedQueues: boolean;
  /** Whether several listeners can share one port, as a channel server's `reusePort` asks. */
  readonly sharesPorts?: boolean;
  /** Absent if there are no datagram endpoints, as on iWARP. */
  readonly datagrams?: DatagramAttributes;
}
