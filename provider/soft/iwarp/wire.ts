/**
 * The frames (FPDUs) of MPA, DDP and RDMAP (RFC 5044, 5041, 5040 and 7306), and of our extension.
 * Numbers are big-endian, except the CRC.
 *
 *               0        2     3       4      8       12      16       20
 *     tagged    | length | DDP | RDMAP | STag | tagged offset | payload ...
 *     untagged  | length | DDP | RDMAP | STag | queue | MSN   | offset | payload ...
 *
 *     after the payload:  | padding to a multiple of 4 | CRC32c, or 0 |
 *
 *     DDP:    0x80 tagged   0x40 last frame of the message   0x03 version
 *     RDMAP:  0xc0 version  0x0f opcode
 *
 * `length` counts the rest of the header and the payload. Writes and Read Responses are tagged. In
 * an untagged frame, only a Send with Invalidate uses the STag. The code calls the STag `key`, the
 * tagged offset `address`, and the MSN `sequence`.
 */
import type { Arrival } from '../../contract.js';

/** Byte offsets in a frame. */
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

/**
 * The range of payload sizes at which we segment messages. The maximum keeps the DDP segment within
 * RFC 5044's 64768 bytes.
 */
export const MIN_PAYLOAD = 64;
export const MAX_PAYLOAD = 64744;
/** The longest frame that a 16-bit length field can describe, with its padding and CRC. */
export const MAX_FRAME = 65544;
/** The largest payload of a frame that follows an `Extent`, which is defined below. */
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

/** Byte offsets in a Read Request's payload. The tables below do the same for other opcodes. */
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
 * Our extension. An Extent precedes a data frame that is not its message's last, or that is too
 * long for the length field. That frame's length field then counts only its header.
 *
 *     0                                    4                           8
 *     | bytes left in the message, from    | the next frame's payload  | padding ...
 *     | the start of the next frame        | size                      |
 *
 * Before a frame longer than `MAX_PAYLOAD`, the Extent is padded to `padded` bytes. On AMD's Zen 3
 * the kernel's copy is many times slower if the destination is up to 31 bytes further into its page
 * than the source. Unpadded headers would cause that shift for a payload that starts near the start
 * of a page.
 */
export const Extent = { rest: 0, payload: 4, size: 8, padded: 232 } as const;
/**
 * Our extension: an acknowledgement and a credit update. docs/iwarp.md specifies the fields.
 *
 *     0         1       2      4        8        12        16
 *     | version | flags | zero | placed | credit | subject |
 *
 * `subject` is the credit needed with the `waiting` flag, and the failed ticket with `refused`.
 */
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
 * The STag of MPA's ready-to-receive (RTR) message, and the sink STag of every read. A Read
 * Response always belongs to the oldest read, so the sink's real key need not be sent. It is not 0,
 * which some adapters treat specially.
 */
export const PLACEHOLDER_KEY = 1;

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
