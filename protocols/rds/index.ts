/** `udapl/rds`: reliable datagram sockets that talk to the Linux kernel's RDS. */
export { DatError } from '../../dat/index.js';
export type { FullAddress, RdsAddress, ServiceAddress } from './address.js';
export type { ConnectionState } from './connection.js';
export type { Counters } from './counters.js';
export type { Message } from './receiver.js';
export { type ConnectionInfo, type DeviceInfo, info, type Info, type SocketInfo } from './info.js';
export type { OperationStatus } from './operation.js';
export type { Region, RegisterOptions } from './region.js';
export {
  type BindOptions,
  createSocket,
  type Notification,
  type OperationOptions,
  type SendOptions,
  type Socket,
  type SocketOptions,
} from './socket.js';
export { configure, type Tunables } from './tunables.js';
