/**
 * The reasons for which a connection ends, and RDMAP's Terminate message (RFC 5040), whose payload
 * is:
 *
 *     0                     1      2             4
 *     | layer | error type  | code | flags, zero | the offending frame's length and header ...
 */
import type { ConnectionEnd } from '../../../support/connection-end.js';
import type { CompletionStatus } from '../../../support/errors.js';
import type { RequestQueue } from '../request-queue.js';

/** The first two bytes of a Terminate. The layer is 0 for RDMAP, 1 for DDP and 2 for MPA. */
export const Cause = {
  localFailure: 0x0000,
  badKey: 0x0100,
  badBounds: 0x0101,
  badRights: 0x0102,
  cannotInvalidate: 0x0109,
  badRdmapVersion: 0x0205,
  badOpcode: 0x0206,
  tooManyReads: 0x0207,
  badOperation: 0x02ff,
  badTaggedKey: 0x1100,
  badTaggedBounds: 0x1101,
  badTaggedVersion: 0x1104,
  badQueue: 0x1201,
  noReceive: 0x1202,
  badSequence: 0x1203,
  badOffset: 0x1204,
  tooLong: 0x1205,
  badUntaggedVersion: 0x1206,
  badCrc: 0x2002,
} as const;

const MEANINGS = new Map<number, string>([
  [Cause.localFailure, 'a failure of its own'],
  [Cause.badKey, 'an invalid key'],
  [Cause.badBounds, 'an access out of bounds'],
  [Cause.badRights, 'an access without the right to it'],
  [Cause.cannotInvalidate, 'a key that cannot be invalidated'],
  [Cause.badOpcode, 'an operation that it does not know'],
  [Cause.tooManyReads, 'too many reads at once'],
  [Cause.badTaggedKey, 'an invalid key'],
  [Cause.badTaggedBounds, 'an access out of bounds'],
  [Cause.noReceive, 'a message with no receive to hold it'],
  [Cause.tooLong, 'a message longer than its receive'],
  [Cause.badCrc, 'a bad CRC'],
]);

export const TERMINATE_CONTROL_SIZE = 4;
/** The M and D flags: the offending frame's length and DDP header follow. */
export const TERMINATE_HAS_HEADER = 0xc0;
/** Where siw on a little-endian machine puts the flags. In the standard these bits are reserved. */
const SIW_FLAGS = 0x07;

/** Why a connection ends. Frame handling throws it, and `TcpConnection` catches it and closes. */
export class Termination extends Error {
  /** The length and header of the frame at fault. */
  header: Uint8Array | undefined = undefined;
  /**
   * Fails our own request that caused the error. It is called after the acknowledged ones have
   * completed.
   */
  failRequest: ((requests: RequestQueue) => void) | undefined = undefined;

  constructor(
    readonly end: ConnectionEnd,
    /** The `Cause` to send in a Terminate; `undefined` to send none. */
    readonly terminate?: number,
    /** The ticket (sequence number) of the peer's request that failed, if one did. */
    readonly failedTicket?: number,
  ) {
    super(end.detail);
  }
}

/** A protocol violation by the peer. `what` completes the sentence "the peer sent". */
export function violation(cause: number, what: string, failedTicket?: number): Termination {
  return new Termination(
    { reason: 'broken', detail: `the peer sent ${what}` },
    cause,
    failedTicket,
  );
}

export function detachedMemory(failedTicket?: number): Termination {
  const detail = 'the buffer of a posted operation was detached';
  const termination = new Termination(
    { reason: 'broken', detail },
    Cause.localFailure,
    failedTicket,
  );
  termination.failRequest = (requests) => requests.failDetached();
  return termination;
}

/** Reads the `Cause` from the payload of a Terminate. */
export function readCause(view: DataView, at: number): number {
  const cause = view.getUint16(at);
  if ((view.getUint8(at + 2) & SIW_FLAGS) === 0) return cause;
  // On a little-endian machine, siw swaps the layer and the error type.
  return ((cause & 0x0f00) << 4) | ((cause & 0xf000) >> 4) | (cause & 0xff);
}

function isProtectionError(cause: number): boolean {
  return cause >> 8 === Cause.badKey >> 8 || cause >> 8 === Cause.badTaggedKey >> 8;
}

export function statusOf(cause: number): CompletionStatus {
  return isProtectionError(cause) ? 'remote-access' : 'remote-responder';
}

/** The termination for a Terminate message from the peer. */
export function terminated(view: DataView, at: number): Termination {
  const meaning = MEANINGS.get(readCause(view, at)) ?? 'an error';
  const raw = view.getUint32(at).toString(16).padStart(8, '0');
  return new Termination({
    reason: 'broken',
    detail: `the peer reported ${meaning} (Terminate ${raw})`,
  });
}
