/** `udapl/testing`: faults for testing an application, and the suite for testing a provider. */
export { DatError } from '../dat/index.js';
export {
  conformanceCases,
  type ConformanceOptions,
  type ConformanceResult,
  runConformance,
} from './conformance/run.js';
export type { PeerPlacement } from './conformance/peer.js';
export { breakEndpoint, injectFault } from './faults.js';
