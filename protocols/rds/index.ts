/** `udapl/rds`: reliable datagram sockets that talk to the Linux kernel's RDS. */
export type { FullAddress, RdsAddress, ServiceAddress } from './address.js';
export type { ConnectionState } from './connection.js';
export type { Counters } from './counters.js';
export type { Message } from './inbox.js';
export { info } from './info.js';
export type { ConnectionInfo, DeviceInfo, Info, SocketInfo } from './info.js';
export type { OperationStatus } from './operation.js';
export type { Region, RegisterOptions } from './region.js';
export { createSocket } from './socket.js';
export type { BindOptions, Notification, OperationOptions } from './socket.js';
export type { SendOptions, Socket, SocketOptions } from './socket.js';
export { configure, type Tunables } from './tunables.js';
