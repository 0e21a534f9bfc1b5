/** `udapl/provider`: what it takes to put another kind of device under the DAT layer. */
export type * from './attributes.js';
export type * from './contract.js';
export * from './datagrams.js';
export type * from './routes.js';
export * from './work.js';
export { type CompletionStatus, DatError, type EndReason } from './errors.js';
export { getProvider, registerProvider } from './registry.js';
