/** `udapl`: the DAT layer. */
export type {
  AdapterAttributes,
  AdapterInfo,
  DatagramAttributes,
  Link,
  PortInfo,
  SocketAddress,
} from '../provider/attributes.js';
export type {
  ConnectionParameters,
  DeviceChange,
  DialParameters,
  IwarpOptions,
  ReadDepths,
} from '../provider/contract.js';
export type { DatErrorDetails } from '../provider/errors.js';
export type { DatagramPeer } from '../provider/datagrams.js';
export { DatError } from '../provider/errors.js';
export type {
  CompletionStatus,
  DatErrorCode,
  EndReason,
  ResolutionStep,
} from '../provider/errors.js';
export type { FabricInfo, PathInfo, PortSpace, ResolvedRoute } from '../provider/routes.js';
export type { RouteOptions, ServiceInfo } from '../provider/routes.js';
export type { Operation } from '../provider/work.js';
export { AddressHandle } from './address-handle.js';
export type { PrivateDataOptions } from './connection-parameters.js';
export { type AcceptOptions, ConnectionRequest } from './connection-request.js';
export type { EndpointState } from './connection.js';
export { DatagramEndpoint, type DatagramEndpointAttributes } from './datagram-endpoint.js';
export type {
  DatagramCounters,
  DatagramSendOptions,
  ReceivedDatagram,
} from './datagram-endpoint.js';
export type { DatagramEndpointLimits, DatagramEndpointOptions } from './datagram-queues.js';
export type { EndpointCounters } from './endpoint-queues.js';
export type { EndpointLimits, EndpointOptions } from './endpoint-setup.js';
export { Endpoint } from './endpoint.js';
export type {
  ConnectOptions,
  DisconnectOptions,
  EndpointAttributes,
  EndpointStatus,
} from './endpoint.js';
export type { ProgressMode } from './engine.js';
export { EventDispatcher } from './event-dispatcher.js';
export type {
  DispatcherCounters,
  DispatcherWaitOptions,
  EventDispatcherOptions,
} from './event-dispatcher.js';
export type * from './events.js';
export { type AdapterCounters, InterfaceAdapter } from './interface-adapter.js';
export { LocalMemoryRegion, type RegionOptions, type RemoteAccess } from './local-memory-region.js';
export type { JoinOptions } from './memberships.js';
export { NotificationObject } from './notification-object.js';
export type { NotificationAgent, NotificationObjectOptions } from './notification-object.js';
export { type AdapterOptions, listAdapters, openAdapter } from './open-adapter.js';
export type {
  CookieOptions,
  ReportOptions,
  RequestOptions,
  SendOptions,
  WriteOptions,
} from './operations.js';
export type { WaitOptions } from './pending.js';
export { ProtectionZone } from './protection-zone.js';
export { RemoteMemoryRegion } from './remote-memory-region.js';
export type { Binding, BindOptions, RemoteRegionOptions } from './remote-memory-region.js';
export { RemoteSegment } from './remote-segment.js';
export type { Resource, ResourceKind } from './resource.js';
export { type LookupOptions, type ResolveAddressOptions, Route } from './route.js';
export type { ResolveRouteOptions, RouteConnectOptions } from './route.js';
export type { LocalMemory, Segment } from './segment.js';
export { type ListenOptions, ServicePoint } from './service-point.js';
export { SharedReceiveQueue, type SharedReceiveQueueOptions } from './shared-receive-queue.js';
export type { AtomicCompletion } from './transfers.js';
export { watchAdapters } from './watch-adapters.js';
export { releaseOnExit } from './workers.js';
