/** `udapl/channel`: fast messages, with no zones, regions or posted receives to think about. */
export { DatError, RemoteSegment } from '../../dat/index.js';
export type { ExposeOptions, MemoryAccess } from '../common/memory-access.js';
export type {
  ChannelOptions,
  ExposedMemory,
  Payload,
  Range,
  Registration,
} from '../messaging/index.js';
export type { Channel, ChannelCounters } from './channel.js';
export { connect, connect$, type ConnectOptions } from './connect.js';
export type { ConsumeOptions } from './consumer.js';
export type { ReadOptions, WriteOptions } from './one-sided.js';
export type { Message, PlacementOptions, Placer } from './reader.js';
export type { ReceiveOptions } from './receives.js';
export { type ChannelServer, listen, type ListenOptions } from './server.js';
