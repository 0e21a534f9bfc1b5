/**
 * The private data of a connection request and of its accept: Linux's `rds_ib_connect_private`. It
 * starts with the source and the destination address, of 4 or 16 bytes each. These big-endian
 * fields follow. Those marked * are udapl's additions, which Linux sends as zero and ignores.
 *
 *      0  | major version   | minor version   | mask of supported minor versions  |
 *      4  | type of service | additions (1) * | service port, or 0 if standard *  |
 *      8  | acknowledged sequence, 8 bytes: sent as zero, and ignored             |
 *     16  | credits                                                               |
 *     20  | generation *                                                          |
 */
import { isIPv4 } from 'node:net';
import { addressFromBytes, addressToBytes, standardServicePort } from './address.js';
import { Violation } from './counters.js';

export interface ConnectPrivate {
  readonly source: string;
  readonly destination: string;
  /** The major version in the high byte, and the minor in the low. */
  readonly version: number;
  readonly typeOfService: number;
  /** The receives that the sender has posted, or 0 if it uses no credits. */
  readonly credits: number;
  /** The fields that udapl adds to Linux's format; `undefined` if the sender is Linux. */
  readonly additions: Additions | undefined;
}

export interface Additions {
  /** The rdma_cm port on which the sender listens. */
  readonly servicePort: number;
  /** A random number that changes whenever the sender's sequence numbers start anew. */
  readonly generation: number;
}

/** Protocol version 3.1, which Linux also proposes. Versions 4.0 and 4.1 have the same framing. */
export const PROPOSED_VERSION = 0x301;
/** The private data of a reject, 1 in host order, that makes Linux try again with version 3.1. */
export const INCOMPATIBLE = new Uint32Array([1]);

const MINOR_VERSIONS = 0b11;
const ADDITIONS_VERSION = 1;

/** Offsets from the end of the two addresses. */
const Offset = {
  version: 0,
  minors: 2,
  typeOfService: 4,
  additions: 5,
  port: 6,
  credits: 16,
  generation: 20,
};
const COMMON_SIZE = 24;

export function encodeConnectPrivate(fields: ConnectPrivate): Buffer {
  const { source, destination, additions } = fields;
  const common = Buffer.alloc(COMMON_SIZE);
  common.writeUInt16BE(fields.version, Offset.version);
  common.writeUInt16BE(MINOR_VERSIONS, Offset.minors);
  common.writeUInt8(fields.typeOfService, Offset.typeOfService);
  common.writeUInt32BE(fields.credits, Offset.credits);
  if (additions !== undefined) {
    const isStandard = additions.servicePort === standardServicePort(source);
    common.writeUInt8(ADDITIONS_VERSION, Offset.additions);
    common.writeUInt16BE(isStandard ? 0 : additions.servicePort, Offset.port);
    common.writeUInt32BE(additions.generation, Offset.generation);
  }
  return Buffer.concat([addressToBytes(source), addressToBytes(destination), common]);
}

/**
 * Throws a `Violation` unless the data is from `source` to `destination`, in a supported version.
 * For a request, the version returned is the negotiated one.
 */
export function decodeConnectPrivate(
  kind: 'request' | 'answer',
  data: Uint8Array,
  { source, destination }: Pick<ConnectPrivate, 'source' | 'destination'>,
): ConnectPrivate {
  const bytes = Buffer.from(data.buffer, data.byteOffset, data.length);
  const width = isIPv4(destination) ? 4 : 16;
  if (bytes.length < 2 * width + COMMON_SIZE) {
    throw new Violation('badHandshakes', `its ${kind} was too short for RDS`);
  }
  const common = bytes.subarray(2 * width);
  const stated = common.readUInt16BE(Offset.version);
  const version =
    kind === 'request' ? negotiateVersion(stated, common.readUInt16BE(Offset.minors)) : stated;
  if (version < PROPOSED_VERSION || version >> 8 > 4) {
    throw new Violation('badVersions', `it speaks RDS ${stated >> 8}.${stated & 0xff}`);
  }
  const [from, to] = [0, width].map((at) => addressFromBytes(bytes.subarray(at, at + width)));
  if (from !== source || to !== destination) {
    throw new Violation('badHandshakes', `its ${kind} was from ${from} to ${to}`);
  }
  const additions = {
    servicePort: common.readUInt16BE(Offset.port) || standardServicePort(source),
    generation: common.readUInt32BE(Offset.generation),
  };
  return {
    source,
    destination,
    version,
    typeOfService: common.readUInt8(Offset.typeOfService),
    credits: common.readUInt32BE(Offset.credits),
    additions: common.readUInt8(Offset.additions) >= ADDITIONS_VERSION ? additions : undefined,
  };
}

/** The version that Linux would answer with, or 0 if it would refuse. */
function negotiateVersion(proposed: number, minors: number): number {
  const major = proposed >> 8;
  if (major === 0) return 0x400;
  if (major === 4 && (minors & MINOR_VERSIONS) !== 0) return minors & 0b10 ? 0x401 : 0x400;
  return proposed === PROPOSED_VERSION ? proposed : 0;
}
