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
export type { DatErrorDetails } from '../support/errors.js';
export type { DatagramPeer } from '../provider/datagrams.js';
export { DatError } from '../support/errors.js';
export type {
  CompletionStatus,
  DatErrorCode,
  EndReason,
  ResolutionStep,
} from '../support/errors.js';
export type { FabricInfo, PathInfo, PortSpace, ResolvedRoute } from '../provider/routes.js';
export type { RouteOptions, ServiceInfo } from '../provider/routes.js';
export type { Operation } from '../provider/work.js';
export { AddressHandle } from './datagram/address-handle.js';
export type { PrivateDataOptions } from '../support/connection-options.js';
export { type AcceptOptions, ConnectionRequest } from './connection/connection-request.js';
export type { EndpointState } from './connection/connection.js';
export { DatagramEndpoint, type DatagramEndpointAttributes } from './datagram/datagram-endpoint.js';
export type {
  DatagramCounters,
  DatagramSendOptions,
  ReceivedDatagram,
} from './datagram/datagram-endpoint.js';
export type {
  DatagramEndpointLimits,
  DatagramEndpointOptions,
} from './datagram/datagram-queues.js';
export type { EndpointCounters } from './endpoint/endpoint-queues.js';
export type { EndpointLimits, EndpointOptions } from './endpoint/endpoint-setup.js';
export { Endpoint } from './endpoint/endpoint.js';
export type {
  ConnectOptions,
  DisconnectOptions,
  EndpointAttributes,
  EndpointStatus,
} from './endpoint/endpoint.js';
export type { ProgressMode } from '../runtime/engine.js';
export { EventDispatcher } from './events/event-dispatcher.js';
export type {
  DispatcherCounters,
  DispatcherWaitOptions,
  EventDispatcherOptions,
} from './events/event-dispatcher.js';
export type * from './events/events.js';
export { type AdapterCounters, InterfaceAdapter } from './adapter/interface-adapter.js';
export {
  LocalMemoryRegion,
  type RegionOptions,
  type RemoteAccess,
} from './memory/local-memory-region.js';
export type { JoinOptions } from './datagram/memberships.js';
export { NotificationObject } from './events/notification-object.js';
export type { NotificationAgent, NotificationObjectOptions } from './events/notification-object.js';
export { type AdapterOptions, listAdapters, openAdapter } from './adapter/open-adapter.js';
export type {
  CookieOptions,
  ReportOptions,
  RequestOptions,
  SendOptions,
  WriteOptions,
} from './endpoint/operations.js';
export type { WaitOptions } from '../runtime/pending.js';
export { ProtectionZone } from './memory/protection-zone.js';
export { RemoteMemoryRegion } from './memory/remote-memory-region.js';
export type { Binding, BindOptions, RemoteRegionOptions } from './memory/remote-memory-region.js';
export { RemoteSegment } from './memory/remote-segment.js';
export type { Resource, ResourceKind } from './adapter/resource.js';
export { type LookupOptions, type ResolveAddressOptions, Route } from './connection/route.js';
export type { ResolveRouteOptions, RouteConnectOptions } from './connection/route.js';
export type { LocalMemory, Segment } from './memory/segment.js';
export { type ListenOptions, ServicePoint } from './connection/service-point.js';
export {
  SharedReceiveQueue,
  type SharedReceiveQueueOptions,
} from './endpoint/shared-receive-queue.js';
export type { AtomicCompletion } from './endpoint/transfers.js';
export { watchAdapters } from './adapter/watch-adapters.js';
export { releaseOnExit } from './adapter/workers.js';
