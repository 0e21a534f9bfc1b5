/**
 * The provider contract: what the DAT layer needs from a device, and nothing that it can do itself.
 *
 * The DAT layer checks every argument, state, bound, privilege and queue depth before it calls a
 * provider, and closes children before their parents. A provider checks only what comes from a
 * peer, and fails by throwing a `DatError`. It never blocks, except that a close or an unbind may
 * wait for a peer or the device to stop accessing memory.
 *
 * A provider may call the `…Events` interfaces at any moment, also from inside a call made to it.
 * Their methods only record the event: they run no user code, and make no call back into the
 * provider except `Destination.close()`.
 */
import type { ConnectionEnd } from '../support/connection-end.js';
import type { ConnectionParameters, DialParameters } from '../support/connection-options.js';
import type { CompletionStatus } from '../support/errors.js';
import type {
  AdapterAttributes,
  AdapterInfo,
  ConnectionManagerName,
  Link,
  SocketAddress,
} from './attributes.js';
import type { DatagramDomain, DatagramQueuePair } from './datagrams.js';
import type { MessageRing } from './message-ring.js';
import type { PathOptions, QueuePairAddress } from './queue-pair-address.js';
import type { FabricInfo, PortSpace, Resolver, RouteOptions } from './routes.js';
import type { ReplySource, WorkRing } from './work-ring.js';
import type {
  Allocation,
  Memory,
  PrivateAllocation,
  Registration,
  Window,
  WorkRequest,
  RemoteRange,
} from './work.js';

/** A driver for one kind of device, like a provider library of libibverbs or of DAT. */
export interface Provider {
  readonly name: string;
  /**
   * Returns the adapters that exist now, usable or not. Throws, with a remedy, if listing fails.
   */
  list(): Omit<AdapterInfo, 'provider'>[];
  open(adapter: string, options: DeviceOptions, events: DeviceEvents): Device;
  /**
   * For a provider whose adapters come and go: calls `onChange` from the event loop whenever
   * `list()` may have changed, until the returned function is called. It must not keep the process
   * alive.
   */
  watch?(onChange: () => void): () => void;
}

export interface DeviceOptions {
  /** The local IP address to use, in place of the adapter's first. */
  readonly address?: string;
  /** The device port to use, from 1, in place of the first active one. */
  readonly devicePort?: number;
  /**
   * How an RDMA device connects. The default is `UDAPL_CM`, else `'socket'` for an InfiniBand or RoCE
   * port that has no IP address, else `'rdma-cm'`. The software device ignores it.
   */
  readonly connectionManager?: ConnectionManagerName;
  /** The links that the software device may use. */
  readonly links?: readonly ('shm' | 'tcp')[];
  /** Settings of the software device's TCP link. */
  readonly iwarp?: IwarpOptions;
}

export interface IwarpOptions {
  /**
   * Whether to offer credits and acknowledgements to peers that also run this package. With
   * `false` every connection is plain iWARP. Default `true`.
   */
  readonly extensions?: boolean;
  /** Whether to ask for a CRC32c on each frame. A peer that asks always gets it. Default `false`. */
  readonly crc?: boolean;
  /**
   * The most payload bytes in a frame. By default, a frame to a peer that does not run this package
   * fits in one TCP segment.
   */
  readonly maxFrameSize?: number;
}

/** An event of the device or its port. The DAT layer closes a device that failed or was removed. */
export type DeviceChange =
  'port-down' | 'port-up' | 'address-changed' | 'device-failed' | 'device-removed';

export interface DeviceEvents {
  /** Asks for `progress()` and then `arm()` to be called soon. Cheap enough for every post. */
  wake(): void;
  changed(change: DeviceChange): void;
}

/** An open device on one port: an `ibv_context`. */
export interface Device {
  readonly attributes: AdapterAttributes;

  /** Returns zeroed, page-aligned memory, of the kind that this device accesses fastest. */
  allocate(length: number): Allocation;
  /** @internal Like `allocate`, for memory that no user will see. */
  allocatePrivate?(length: number): PrivateAllocation;
  createDomain(): Domain;
  createCompletionQueue(options: CompletionQueueOptions): CompletionQueue;
  /**
   * `rdma_listen`. With no address it listens on the adapter's own; with port 0, on a free port.
   */
  listen(options: ListenOptions, onRequest: (request: IncomingConnection) => void): Listener;
  /**
   * Creates a resolver of addresses and routes. Optional, but `udapl/cm` and DAT routes need it.
   */
  createResolver?(options: RouteOptions): Resolver;

  /**
   * Does the work that is ready, and returns whether there was any. It is called in a tight loop,
   * so it must not allocate, and its cost must depend on the active objects, not on all that exist.
   * A loop of these calls must drive everything, connection set-up included, with no event loop.
   */
  progress(): boolean;
  /**
   * Called before the thread sleeps: from now on any new work must lead to `wake()`, as after
   * `ibv_req_notify_cq`. It must poll once more after arming, and return `true` if that found work,
   * in which case the thread stays awake.
   */
  arm(): boolean;

  /** Simulates the change, for `injectFault`. Only software devices have this. */
  inject?(change: DeviceChange): void;
  /** Releases the device at once. Memory from `allocate` stays valid until it is released. */
  close(): void;
}

export interface CompletionQueueOptions {
  readonly capacity: number;
  /** Called after a solicited receive has been reported through this queue. */
  readonly onSolicited?: () => void;
  /**
   * Called when the device has lost completions. The provider also ends each affected queue pair.
   */
  readonly onOverflow: () => void;
}

/** An `ibv_cq`. It delivers completions to the `QueuePairEvents` of the queue pairs that use it. */
export interface CompletionQueue {
  /** Like `Device.progress`, but it need only find this queue's completions: `ibv_poll_cq`. */
  poll(): void;
  /**
   * @internal Like `poll`. But if all that it finds is the success of a shared ring's oldest slot, it
   * returns that ring, and the caller must complete the slot.
   */
  pollForOne?(): WorkRing | undefined;
  /** @internal Returns the device's only busy queue pair, if it is likely to get a reply very soon. */
  replySource?(): ReplySource | undefined;
  /**
   * Resizes to `capacity` completions, losing none, or throws and changes nothing. The DAT layer
   * grows the queue to cover a queue pair's depths before it creates that queue pair.
   */
  resize(capacity: number): void;
  close(): void;
}

export interface RegisterOptions {
  /** `Access` bits. Remote write and remote atomic always come with local write. */
  readonly access: number;
  /**
   * Whether remote addresses are offsets instead of virtual addresses. The provider chooses whether
   * offset 0 is the region's first byte or the start of that byte's page.
   */
  readonly zeroBased: boolean;
  /** Whether the device may place a message's bytes out of order. A provider may ignore it. */
  readonly relaxedOrdering?: boolean;
}

/** A protection domain: an `ibv_pd`. */
export interface Domain {
  register(memory: Memory, options: RegisterOptions): Registration;
  /**
   * `ibv_alloc_mw`, on a device that has `attributes.windows` or `endpointWindows`. A `scoped`
   * window serves only the queue pair that binds it, whose peer may invalidate it.
   */
  createWindow?(options: { readonly scoped: boolean }): Window;
  /** `ibv_create_srq`, on a device whose `attributes.maxSharedQueueDepth` is not 0. */
  createSharedQueue?(options: SharedQueueOptions): SharedQueue;
  createQueuePair(options: QueuePairOptions, events: QueuePairEvents): QueuePair;
  /** Creates UD queue pairs and address handles, on a device that has `attributes.datagrams`. */
  readonly datagrams?: DatagramDomain;
  close(): void;
}

export interface SharedQueueOptions {
  readonly depth: number;
  readonly maxSegments: number;
  /**
   * Called when the SRQ has failed for good. The provider also ends each queue pair that uses it.
   */
  readonly onFailure: () => void;
}

/** A shared receive queue: an `ibv_srq`. Each receive completes on the queue pair that took it. */
export interface SharedQueue {
  post(receive: WorkRequest): void;
  /** Resizes to `depth` receives, never fewer than are posted, or throws and changes nothing. */
  resize(depth: number): void;
  close(): void;
}

export interface QueuePairOptions {
  readonly requestQueue: CompletionQueue;
  readonly receiveQueue: CompletionQueue;
  /** The SRQ to take receives from, if any. With one, `maxReceives` is 0. */
  readonly sharedQueue: SharedQueue | undefined;
  readonly maxRequests: number;
  readonly maxReceives: number;
  readonly maxSegments: number;
  /** How many reads and atomics to serve at once (IRD). The handshake may lower it. */
  readonly maxReadsIn: number;
  /** How many reads and atomics to issue at once (ORD). The handshake may lower it. */
  readonly maxReadsOut: number;
}

/**
 * One end of a reliable connection: an RC `ibv_qp` with its `rdma_cm_id`. It connects at most once.
 */
export interface QueuePair {
  /**
   * @internal Whether it has taken the request ring of `QueuePairEvents.rings`. It then finds new work
   * there at `submit()`, and is given only binds by `postRequest`. It may complete successes there too.
   */
  readonly sharesRequestRing?: boolean;
  /** @internal The same for the receive ring. */
  readonly sharesReceiveRing?: boolean;
  /**
   * Starts connecting, as `rdma_connect` does, and never throws; `established` or `ended` follows.
   * The address is numeric, and a loopback address means this host, whichever address the adapter
   * has. If a `resolver` is given, the connection takes over its resolved route to `remote`.
   */
  connect(
    remote: SocketAddress,
    privateData: Uint8Array,
    parameters: DialParameters,
    resolver?: Resolver,
  ): void;
  /**
   * Whether nothing has answered `connect` yet, so that another address may be tried instead.
   * @internal
   */
  readonly isUnanswered?: boolean;
  /**
   * Accepts a request that came to this device, as `rdma_accept` does; otherwise like `connect`.
   */
  accept(
    request: IncomingConnection,
    privateData: Uint8Array,
    parameters: ConnectionParameters,
  ): void;
  /**
   * Returns the address for a peer's `connectQueuePair`, with this entry of the GID table or else the best.
   * A device has both calls or neither.
   */
  queuePairAddress?(gidIndex: number | undefined): QueuePairAddress;
  /**
   * Moves to RTS from what `queuePairAddress` last returned, with no handshake, in place of `connect` or
   * `accept`. It returns the connection instead of calling `established`. If it throws, the queue
   * pair is still unconnected, unless it has called `ended`.
   */
  connectQueuePair?(peer: QueuePairAddress, options: PathOptions): ConnectionInfo;

  /**
   * Adds a request to the send queue, where it need not start before the next `submit()`. It is
   * called only after `established`, and throws nothing: a queue pair that has failed ignores the
   * request.
   */
  postRequest(request: WorkRequest): void;
  /** Adds a receive, as `postRequest` adds a request. It may be called before connecting. */
  postReceive(receive: WorkRequest): void;
  /** Starts all that was posted since the last call, with as few native calls as it can. */
  submit(): void;

  /** Starts an orderly close, once every request has completed; `ended` follows. */
  disconnect(): void;
  /**
   * Ends any connection, which the peer sees as a disconnect. Before returning, it reports the
   * completions that have already happened, and reports as flushed each receive that was taken from
   * an SRQ but not filled. Afterwards it reports nothing and touches no posted memory.
   */
  close(): void;
}

export interface ConnectionInfo {
  readonly local: SocketAddress;
  readonly remote: SocketAddress;
  readonly link: Link;
  /** The private data of the peer's accept; empty on the accepting side. */
  readonly privateData: Uint8Array;
  /** Whether a completed send or write has been placed in the peer's memory. */
  readonly placesOnCompletion: boolean;
  /**
   * Whether a send waits for this peer to post a receive. If not, a send that finds no receive
   * breaks the connection.
   */
  readonly sendWaitsForReceive: boolean;
  /** Whether this peer accepts immediate data. */
  readonly immediateData: boolean;
  /** Whether this peer serves atomics. */
  readonly atomics: boolean;
  /** How many reads and atomics may be in flight; the provider holds back the rest. */
  readonly maxReadsOut: number;
  /**
   * @internal Whether a long message moves faster by a copy through allocated memory than straight
   * from the application's registered memory. It is only a hint, and `false` by default.
   */
  readonly prefersStagedSends?: boolean;
  /** @internal With `readDirectly`: whether the peer also reads registered memory without our thread. */
  readonly peerReadsRegistered?: () => boolean;
  /**
   * @internal Declares that the peer does not wait for its sends to complete, so that a few
   * acknowledgements can be gathered into one.
   */
  readonly acknowledgeLazily?: () => void;
  /**
   * @internal Opens the connection's message ring, once. Returns `undefined` if it has none, or has
   * ended. `onReady` is called, as the `…Events` are, while a record waits or when there is room.
   */
  readonly openMessageRing?: (onReady: () => void) => MessageRing | undefined;
  /**
   * @internal Copies ranges of the peer's memory to `sink` at once, with no work requests, and in no
   * order with those. `bounds` has pairs of an offset in `source` and a length, which the caller has checked.
   * Returns `false` if it cannot, and may then have changed `sink`.
   */
  readonly readDirectly?: (
    sink: Uint8Array,
    source: RemoteRange,
    bounds: readonly number[],
  ) => boolean;
}

/** The operation that consumed a receive, if it was not a plain send. */
export type Arrival = 'send-immediate' | 'send-invalidate' | 'write-immediate';

/**
 * What a provider reports about a queue pair. Completions come in posting order for each queue, at
 * most once each, and name the request by its `id`. When a connection ends, the provider reports
 * only a request that failed for a reason of its own: the DAT layer flushes the others after
 * `QueuePair.close()`.
 */
export interface QueuePairEvents {
  /**
   * @internal The endpoint's own work queues. They are offered only to the built-in providers, since
   * one that wraps another must see each post and each completion.
   */
  readonly rings?: { readonly requests: WorkRing; readonly receives: WorkRing };
  requestCompleted(id: number, status: CompletionStatus): void;
  /**
   * Reports a receive, possibly before `established`. `value` is the immediate data or the
   * invalidated key, according to `arrival`.
   */
  receiveCompleted(
    id: number,
    status: CompletionStatus,
    length: number,
    arrival?: Arrival,
    value?: number,
  ): void;
  established(connection: ConnectionInfo): void;
  /**
   * The connection has ended or failed to start, whatever the cause. Only the first call counts.
   */
  ended(end: ConnectionEnd): void;
}

export interface ListenOptions {
  readonly address: string | undefined;
  readonly port: number;
  readonly backlog: number;
  /**
   * The rdma_cm port space. It is `'udp'` only on a device that has datagrams, and the requests are
   * then service lookups (SIDR).
   */
  readonly portSpace?: PortSpace;
  /**
   * Shares the port with this user's other listeners that set it, as `SO_REUSEPORT` does: each
   * request goes to one of them. It is set only on a device that has `attributes.sharesPorts`, and
   * only in the `'tcp'` port space.
   */
  readonly reusePort?: boolean;
}

/** A listening port: an `rdma_cm_id` after `rdma_listen`. */
export interface Listener {
  readonly local: SocketAddress;
  /** Refuses new requests. Those already reported, and connections, live on. */
  close(): void;
}

/**
 * The peer's read depths (IRD and ORD), expressed as the limits on this side that would match them.
 */
export interface ReadDepths {
  /** How many reads and atomics the peer wants to have in flight. */
  readonly maxReadsIn: number;
  /** How many reads and atomics the peer serves at once. */
  readonly maxReadsOut: number;
}

/** A request to connect. It is answered exactly once: by `QueuePair.accept`, `answer` or `reject`. */
export interface IncomingConnection {
  readonly local: SocketAddress;
  readonly remote: SocketAddress;
  readonly privateData: Uint8Array;
  /** The peer's IRD and ORD; absent if the request carried none. */
  readonly readDepths?: ReadDepths;
  readonly fabric?: FabricInfo;
  /** @internal Whether `accept` establishes the connection at once, and with a message ring. */
  readonly hasMessageRing?: boolean;
  /**
   * Replies to a service lookup with this queue pair, which has the default qkey. If it throws, the
   * lookup is still unanswered.
   */
  answer?(queuePair: DatagramQueuePair, privateData: Uint8Array): void;
  reject(privateData: Uint8Array): void;
}
