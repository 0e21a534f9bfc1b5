/**
 * The UDP payloads of `soft`. Numbers are big-endian. docs/cm.md lists the kinds.
 *
 *                0      2         3      4        8           12           16
 *     datagram   | "ud" | version | kind | qkey   | immediate | payload ...
 *     lookup,    | "ud" | version | kind | serial | qkey      | queue pair | private data ...
 *     reply
 */
import type { DatagramAttributes } from '../../attributes.js';
import { MAX_SEGMENTS } from '../limits.js';

/** InfiniBand's own limits, so that a program that works on `soft` works on hardware. */
export const LIMITS: DatagramAttributes = {
  maxSize: 4096,
  maxSegments: MAX_SEGMENTS,
  maxPrivateData: { connect: 180, accept: 136, reject: 136 },
};

/** rdma_cm names a multicast group by its address alone, so every group uses this UDP port. */
export const MULTICAST_PORT = 24791;

const VERSION = 1;
/** The first word: "ud", the version, and a kind. */
const kind = (number: number): number => 0x7564_0000 | (VERSION << 8) | number;

export const Kind = {
  datagram: kind(0),
  datagramWithImmediate: kind(1),
  lookup: kind(2),
  answer: kind(3),
  rejection: kind(4),
  nobodyListens: kind(5),
};

export const DatagramAt = { kind: 0, qkey: 4, immediate: 8, payload: 12 };
const LookupAt = { kind: 0, serial: 4, qkey: 8, queuePair: 12, privateData: 16 };

/**
 * One byte more than the longest valid lookup or reply, so that an oversized one can be detected.
 */
export const LOOKUP_BUFFER_SIZE = LookupAt.privateData + LIMITS.maxPrivateData.connect + 1;

/** A lookup, or the reply that has the same `serial`. */
export interface LookupMessage {
  readonly kind: number;
  readonly serial: number;
  readonly qkey: number;
  readonly queuePair: number;
  readonly privateData: Uint8Array;
}

const WORDS = ['kind', 'serial', 'qkey', 'queuePair'] as const;

export function encodeLookup(message: Partial<LookupMessage>): Uint8Array {
  const { privateData = [] } = message;
  const bytes = new Uint8Array(LookupAt.privateData + privateData.length);
  const view = new DataView(bytes.buffer);
  for (const word of WORDS) view.setUint32(LookupAt[word], message[word] ?? 0);
  bytes.set(privateData, LookupAt.privateData);
  return bytes;
}

/** Returns `undefined` if the length is invalid. The caller checks the kind. */
export function decodeLookup(bytes: Uint8Array): LookupMessage | undefined {
  if (bytes.length < LookupAt.privateData || bytes.length >= LOOKUP_BUFFER_SIZE) return undefined;
  const view = new DataView(bytes.buffer, bytes.byteOffset);
  const [kind, serial, qkey, queuePair] = WORDS.map((word) => view.getUint32(LookupAt[word]));
  return { kind, serial, qkey, queuePair, privateData: bytes.slice(LookupAt.privateData) };
}
