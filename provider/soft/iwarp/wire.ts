/** The frames of MPA, DDP and RDMAP (RFC 5044, 5041, 5040 and 7306), and those of our extension. */
import type { Arrival } from '../../contract.js';

/** Offsets in a frame, which starts with its length. All is big-endian but the CRC. */
export const At = {
  ddp: 2,
  rdmap: 3,
  key: 4,
  // Tagged.
  addressHigh: 8,
  addressLow: 12,
  // Untagged.
  queue: 8,
  sequence: 12,
  offset: 16,
} as const;

export const LENGTH_SIZE = 2;
export const TAGGED_HEADER = 16;
export const UNTAGGED_HEADER = 20;
export const CRC_SIZE = 4;

export const DDP_TAGGED = 0x80;
export const DDP_LAST = 0x40;
export const DDP_VERSION = 0x01;
export const DDP_VERSION_MASK = 0x03;
export const RDMAP_VERSION = 0x40;
export const RDMAP_VERSION_MASK = 0xc0;
export const OPCODE_MASK = 0x0f;

/** The range of payload sizes at which we cut messages; the upper keeps within the RFC's 64768. */
export const MIN_PAYLOAD = 64;
export const MAX_PAYLOAD = 64744;
/** The most bytes in a standard frame that a peer can describe. */
export const MAX_FRAME = 65544;
/** The most payload in a frame that an Extent announces. */
export const MAX_LONG_PAYLOAD = 1 << 20;

export const Opcode = {
  write: 0,
  readRequest: 1,
  readResponse: 2,
  send: 3,
  sendInvalidate: 4,
  sendSolicited: 5,
  sendSolicitedInvalidate: 6,
  terminate: 7,
  immediate: 8,
  immediateSolicited: 9,
  atomicRequest: 10,
  atomicResponse: 11,
  extent: 14,
  status: 15,
} as const;

export const Queue = { send: 0, read: 1, terminate: 2, atomic: 3, extension: 4 } as const;

/** The payloads of fixed size, as offsets. */
export const ReadRequest = {
  sinkKey: 0,
  sinkHigh: 4,
  sinkLow: 8,
  length: 12,
  key: 16,
  addressHigh: 20,
  addressLow: 24,
  size: 28,
} as const;

export const AtomicRequest = {
  operation: 0,
  id: 4,
  key: 8,
  addressHigh: 12,
  addressLow: 16,
  operand: 20,
  operandMask: 28,
  compare: 36,
  compareMask: 44,
  size: 52,
} as const;

export const AtomicResponse = { id: 0, value: 4, size: 12 } as const;
export const Immediate = { value: 0, size: 8 } as const;
/**
 * It is sent padded. The kernel's copy of a payload is many times slower on AMD's Zen 3 if that moves
 * it up to 31 bytes further into a page, as bare headers do for data near the start of one.
 */
export const Extent = { rest: 0, payload: 4, size: 8, padded: 232 } as const;
export const Status = {
  version: 0,
  flags: 1,
  placed: 4,
  credit: 8,
  subject: 12,
  size: 16,
} as const;

export const AtomicOperation = { fetchAdd: 0, compareSwap: 2 } as const;
export const StatusFlag = { shared: 1, waiting: 2, closing: 4, refused: 8 } as const;
export const EXTENSION_VERSION = 1;

/**
 * The key of a ready signal, and of the sink of every read. A response can only fill the oldest
 * read, so no real key need leave the host; some adapters treat 0 specially.
 */
export const NOMINAL_KEY = 1;

/** The bytes after a payload: padding to a multiple of four, then the CRC. */
export function trailerSize(payload: number): number {
  return (-payload & 3) + CRC_SIZE;
}

export function isSend(opcode: number): boolean {
  return opcode >= Opcode.send && opcode <= Opcode.sendSolicitedInvalidate;
}

export function isImmediate(opcode: number): boolean {
  return opcode === Opcode.immediate || opcode === Opcode.immediateSolicited;
}

export function invalidates(opcode: number): boolean {
  return opcode === Opcode.sendInvalidate || opcode === Opcode.sendSolicitedInvalidate;
}

export function isSolicited(opcode: number): boolean {
  return (
    opcode === Opcode.sendSolicited ||
    opcode === Opcode.sendSolicitedInvalidate ||
    opcode === Opcode.immediateSolicited
  );
}

export function arrivalOf(opcode: number): Arrival | undefined {
  if (isImmediate(opcode)) return 'write-immediate';
  return invalidates(opcode) ? 'send-invalidate' : undefined;
}
