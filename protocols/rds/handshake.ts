/** The private data of a request to connect, and of its answer. */
import { isIPv4 } from 'node:net';
import { addressFromBytes, addressToBytes, standardServicePort } from './address.js';
import { Violation } from './counters.js';

export interface Greeting {
  readonly source: string;
  readonly destination: string;
  /** The major version in the high byte, and the minor in the low. */
  readonly version: number;
  readonly typeOfService: number;
  /** 0 if the sender does without flow control. */
  readonly credits: number;
  /** What this package adds, in bytes that Linux sends as zero and ignores. */
  readonly extras: Extras | undefined;
}

export interface Extras {
  /** Where the sender listens. */
  readonly servicePort: number;
  /** A random number that lasts as long as the sender's sequence numbers do. */
  readonly generation: number;
}

/** What Linux itself proposes. The framing of 4.0 and 4.1 is the same. */
export const PROPOSED_VERSION = 0x301;
/** A reject with this makes Linux try again with version 3.1: the number 1, in host order. */
export const INCOMPATIBLE = new Uint32Array([1]);

const MINOR_VERSIONS = 0b11;
const EXTRAS_VERSION = 1;

/** Offsets from the end of the two addresses. */
const At = {
  version: 0,
  minors: 2,
  typeOfService: 4,
  extras: 5,
  port: 6,
  credits: 16,
  generation: 20,
};
const TERMS_SIZE = 24;

export function encodeGreeting(greeting: Greeting): Buffer {
  const { source, destination, extras } = greeting;
  const terms = Buffer.alloc(TERMS_SIZE);
  terms.writeUInt16BE(greeting.version, At.version);
  terms.writeUInt16BE(MINOR_VERSIONS, At.minors);
  terms.writeUInt8(greeting.typeOfService, At.typeOfService);
  terms.writeUInt32BE(greeting.credits, At.credits);
  if (extras !== undefined) {
    const isStandard = extras.servicePort === standardServicePort(source);
    terms.writeUInt8(EXTRAS_VERSION, At.extras);
    terms.writeUInt16BE(isStandard ? 0 : extras.servicePort, At.port);
    terms.writeUInt32BE(extras.generation, At.generation);
  }
  return Buffer.concat([addressToBytes(source), addressToBytes(destination), terms]);
}

/** Reads a greeting that must be from `source` to `destination`. A request's version is settled. */
export function decodeGreeting(
  kind: 'request' | 'answer',
  data: Uint8Array,
  { source, destination }: Pick<Greeting, 'source' | 'destination'>,
): Greeting {
  const bytes = Buffer.from(data.buffer, data.byteOffset, data.length);
  const width = isIPv4(destination) ? 4 : 16;
  if (bytes.length < 2 * width + TERMS_SIZE) {
    throw new Violation('badHandshakes', `its ${kind} was too short for RDS`);
  }
  const terms = bytes.subarray(2 * width);
  const stated = terms.readUInt16BE(At.version);
  const version = kind === 'request' ? agree(stated, terms.readUInt16BE(At.minors)) : stated;
  if (version < PROPOSED_VERSION || version >> 8 > 4) {
    throw new Violation('badVersions', `it speaks RDS ${stated >> 8}.${stated & 0xff}`);
  }
  const [from, to] = [0, width].map((at) => addressFromBytes(bytes.subarray(at, at + width)));
  if (from !== source || to !== destination) {
    throw new Violation('badHandshakes', `its ${kind} was from ${from} to ${to}`);
  }
  const extras = {
    servicePort: terms.readUInt16BE(At.port) || standardServicePort(source),
    generation: terms.readUInt32BE(At.generation),
  };
  return {
    source,
    destination,
    version,
    typeOfService: terms.readUInt8(At.typeOfService),
    credits: terms.readUInt32BE(At.credits),
    extras: terms.readUInt8(At.extras) >= EXTRAS_VERSION ? extras : undefined,
  };
}

/** The version that Linux would answer with, or 0 if it would refuse. */
function agree(proposed: number, minors: number): number {
  const major = proposed >> 8;
  if (major === 0) return 0x400;
  if (major === 4 && (minors & MINOR_VERSIONS) !== 0) return minors & 0b10 ? 0x401 : 0x400;
  return proposed === PROPOSED_VERSION ? proposed : 0;
}
