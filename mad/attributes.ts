/**
 * Decoders of the attributes that have typed queries: InfiniBand specification, chapters 14 and 16.
 */
import { hex } from './wire.js';

export type NodeType = 'adapter' | 'switch' | 'router' | 'unknown';

/** The NodeInfo attribute. Each GUID is `0x` and 16 hex digits. */
export interface NodeInfo {
  readonly type: NodeType;
  /** The number of ports, not counting port 0 of a switch. */
  readonly portCount: number;
  readonly guid: string;
  readonly systemGuid: string;
  /** The port through which the query came in. */
  readonly localPort: number;
  /** The GUID of `localPort`. All ports of a switch share one GUID. */
  readonly portGuid: string;
  readonly partitionCapacity: number;
  readonly vendorId: number;
  readonly deviceId: number;
  readonly revision: number;
}

export type PortState = 'down' | 'initializing' | 'armed' | 'active' | 'unknown';

export type PhysicalState =
  'sleep' | 'polling' | 'disabled' | 'training' | 'link-up' | 'recovering' | 'test' | 'unknown';

export type LinkSpeed = 'SDR' | 'DDR' | 'QDR' | 'FDR' | 'EDR' | 'HDR' | 'NDR' | 'unknown';

/** The PortInfo attribute. On a switch only port 0 has a prefix, LIDs and capabilities. */
export interface SubnetPortInfo {
  /** The subnet's prefix, as `0x` and 16 hex digits. */
  readonly gidPrefix: string;
  /**
   * The base LID, or 0 until a subnet manager has assigned one. The port answers to `2 ** lmc`
   * LIDs, starting at this one.
   */
  readonly lid: number;
  readonly lmc: number;
  readonly managerLid: number;
  /** The bits of CapabilityMask. */
  readonly capabilities: number;
  /** The port through which the query came in. */
  readonly localPort: number;
  readonly state: PortState;
  readonly physicalState: PhysicalState;
  /** The active link width in lanes; 0 for an unknown code. */
  readonly width: number;
  /** The active speed of each lane. */
  readonly speed: LinkSpeed;
  /** NeighborMTU in bytes; 0 for an unknown code. */
  readonly mtu: number;
}

/** The PortCounters attribute: counts of 4 to 32 bits, which saturate. A word is 4 bytes. */
export interface PortCounters {
  readonly symbolErrors: number;
  readonly linkRecoveries: number;
  readonly linkDowns: number;
  readonly receiveErrors: number;
  readonly remotePhysicalErrors: number;
  readonly switchRelayErrors: number;
  readonly sendDiscards: number;
  readonly sendConstraintErrors: number;
  readonly receiveConstraintErrors: number;
  readonly linkIntegrityErrors: number;
  readonly bufferOverruns: number;
  readonly vl15Drops: number;
  readonly wordsSent: number;
  readonly wordsReceived: number;
  readonly packetsSent: number;
  readonly packetsReceived: number;
  /** Ticks in which the port had data to send and could not. */
  readonly sendWaits: number;
}

/** The PortCountersExtended attribute. A device may leave the unicast and multicast counts at 0. */
export interface ExtendedPortCounters {
  readonly wordsSent: bigint;
  readonly wordsReceived: bigint;
  readonly packetsSent: bigint;
  readonly packetsReceived: bigint;
  readonly unicastPacketsSent: bigint;
  readonly unicastPacketsReceived: bigint;
  readonly multicastPacketsSent: bigint;
  readonly multicastPacketsReceived: bigint;
}

type Codes<T> = Partial<Record<number, T>>;

const NODE_TYPES: Codes<NodeType> = { 1: 'adapter', 2: 'switch', 3: 'router' };
const STATES: Codes<PortState> = { 1: 'down', 2: 'initializing', 3: 'armed', 4: 'active' };
const PHYSICAL_STATES: Codes<PhysicalState> = {
  1: 'sleep',
  2: 'polling',
  3: 'disabled',
  4: 'training',
  5: 'link-up',
  6: 'recovering',
  7: 'test',
};
const WIDTHS: Codes<number> = { 1: 1, 2: 4, 4: 8, 8: 12, 16: 2 };
const SPEEDS: Codes<LinkSpeed> = { 1: 'SDR', 2: 'DDR', 4: 'QDR' };
const EXTENDED_SPEEDS: Codes<LinkSpeed> = { 1: 'FDR', 2: 'EDR', 4: 'HDR', 8: 'NDR' };
const MTUS: Codes<number> = { 1: 256, 2: 512, 3: 1024, 4: 2048, 5: 4096 };
const DESCRIPTION_SIZE = 64;

/** @internal */
export const guidAt = (view: DataView, offset: number): string =>
  hex(view.getBigUint64(offset), 16);

/** @internal */
export const portStateOf = (code: number): PortState => STATES[code] ?? 'unknown';

/** @internal */
export function decodeNodeInfo(view: DataView): NodeInfo {
  return {
    type: NODE_TYPES[view.getUint8(2)] ?? 'unknown',
    portCount: view.getUint8(3),
    guid: guidAt(view, 12),
    systemGuid: guidAt(view, 4),
    localPort: view.getUint8(36),
    portGuid: guidAt(view, 20),
    partitionCapacity: view.getUint16(28),
    vendorId: view.getUint32(36) & 0xffffff,
    deviceId: view.getUint16(30),
    revision: view.getUint32(32),
  };
}

/** @internal */
export function decodeNodeDescription(view: DataView): string {
  const text = Buffer.from(view.buffer, view.byteOffset, DESCRIPTION_SIZE).toString('utf8');
  return text.split('\0', 1)[0];
}

/** @internal */
export function decodePortInfo(view: DataView): SubnetPortInfo {
  const highNibble = (offset: number): number => view.getUint8(offset) >> 4;
  const extendedSpeed = highNibble(62);
  const speed = extendedSpeed === 0 ? SPEEDS[highNibble(35)] : EXTENDED_SPEEDS[extendedSpeed];
  return {
    gidPrefix: guidAt(view, 8),
    lid: view.getUint16(16),
    lmc: view.getUint8(34) & 7,
    managerLid: view.getUint16(18),
    capabilities: view.getUint32(20),
    localPort: view.getUint8(28),
    state: portStateOf(view.getUint8(32) & 0xf),
    physicalState: PHYSICAL_STATES[highNibble(33)] ?? 'unknown',
    width: WIDTHS[view.getUint8(31)] ?? 0,
    speed: speed ?? 'unknown',
    mtu: MTUS[highNibble(36)] ?? 0,
  };
}

/** @internal */
export function decodePortCounters(view: DataView): PortCounters {
  return {
    symbolErrors: view.getUint16(4),
    linkRecoveries: view.getUint8(6),
    linkDowns: view.getUint8(7),
    receiveErrors: view.getUint16(8),
    remotePhysicalErrors: view.getUint16(10),
    switchRelayErrors: view.getUint16(12),
    sendDiscards: view.getUint16(14),
    sendConstraintErrors: view.getUint8(16),
    receiveConstraintErrors: view.getUint8(17),
    linkIntegrityErrors: view.getUint8(19) >> 4,
    bufferOverruns: view.getUint8(19) & 0xf,
    vl15Drops: view.getUint16(22),
    wordsSent: view.getUint32(24),
    wordsReceived: view.getUint32(28),
    packetsSent: view.getUint32(32),
    packetsReceived: view.getUint32(36),
    sendWaits: view.getUint32(40),
  };
}

/** @internal */
export function decodeExtendedPortCounters(view: DataView): ExtendedPortCounters {
  return {
    wordsSent: view.getBigUint64(8),
    wordsReceived: view.getBigUint64(16),
    packetsSent: view.getBigUint64(24),
    packetsReceived: view.getBigUint64(32),
    unicastPacketsSent: view.getBigUint64(40),
    unicastPacketsReceived: view.getBigUint64(48),
    multicastPacketsSent: view.getBigUint64(56),
    multicastPacketsReceived: view.getBigUint64(64),
  };
}
