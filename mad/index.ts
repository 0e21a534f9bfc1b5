/** `udapl/mad`: management datagrams, for asking an InfiniBand subnet about itself. */
export {
  type CompletionStatus,
  DatError,
  type DatErrorCode,
  type DatErrorDetails,
  type EndReason,
  type ResolutionStep,
} from '../support/errors.js';
export type { GidTarget, LidTarget, MadTarget, MadWaitOptions, PathTarget } from './arguments.js';
export type {
  ExtendedPortCounters,
  LinkSpeed,
  NodeInfo,
  NodeType,
  PhysicalState,
  PortCounters,
  PortState,
  SubnetPortInfo,
} from './attributes.js';
export { listMadDevices, type MadDevice, openMadDevice } from './device.js';
export type { LocalPortInfo, MadDeviceInfo } from './driver.js';
export { discoverFabric, type Fabric, type FabricNode, type FabricPort } from './fabric.js';
export type { IncomingMad, MadReply } from './incoming.js';
export type { CounterOptions, MadPort, MadRequest, SubnetQueryOptions } from './port.js';
export type { MadOutcome, MadService, ServeOptions } from './service.js';
export type { Mad } from './wire.js';
