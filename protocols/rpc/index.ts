/** `udapl/rpc`: typed calls, remote streams, worker pools and remote memory, on channels. */
export { DatError } from '../channel/index.js';
export type {
  ConnectOptions,
  ExposeOptions,
  Range,
  ReadOptions,
  Registration,
  WriteOptions,
} from '../channel/index.js';
export { type Client, connect } from './client.js';
export { expose, type MemoryHandle } from './memory-handle.js';
export type { CallOptions, StreamOptions } from './options.js';
export { connectPool, type Pool, type PoolOptions } from './pool.js';
export type { MapOptions } from './pool-map.js';
export type { RemoteMemory } from './remote-memory.js';
export { serve, type ServeOptions, type Server } from './server.js';
export type { Overflow } from './source.js';
export type { CallContext, CallName, InputOf, ItemOf, ResultOf, StreamName } from './types.js';
export type { ServerAddress } from './upstream.js';
