/** `udapl/channel`: fast messages, with no zones, regions or posted receives to think about. */
// Node opens all the modules of one import depth at once. Importing channel.js here spreads the
// files over more depths, so that loading fits a low `ulimit -n`, such as 64. For the same reason
// `DatError` does not come straight from dat/.
import './channel.js';

export { DatError } from './errors.js';
export type { Channel } from './channel.js';
export { connect, connect$, type ConnectOptions } from './connect.js';
export type { ConsumeOptions } from './consumer.js';
export type { Payload } from './copy.js';
export type { Registration } from './memory.js';
export type { Message, PlacementOptions, Placer } from './reader.js';
export type { ReceiveOptions } from './receives.js';
export { type ChannelServer, listen, type ListenOptions } from './server.js';
export type { ChannelOptions } from './settings.js';
