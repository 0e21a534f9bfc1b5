/** `udapl/provider`: what it takes to put another kind of device under the DAT layer. */
export type * from './attributes.js';
export type * from './contract.js';
export * from './datagrams.js';
export type * from './routes.js';
export * from './work.js';
export { DatError } from '../support/errors.js';
export type {
  CompletionStatus,
  DatErrorCode,
  DatErrorDetails,
  EndReason,
} from '../support/errors.js';
export type { ResolutionStep } from '../support/errors.js';
export { getProvider, registerProvider } from './registry.js';
