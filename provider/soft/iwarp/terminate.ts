/** Why a connection stops, and how a Terminate message says so. */
import type { ConnectionEnd } from '../../../support/connection-end.js';
import type { CompletionStatus } from '../../../support/errors.js';
import type { RequestQueue } from '../request-queue.js';

/** The first two bytes of a Terminate: a layer and an error type of four bits each, then a code. */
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
/** The flags which say that the offending frame's length and header follow. */
export const TERMINATE_HAS_HEADER = 0xc0;
const SIW_FLAGS = 0x07;

/** Thrown to stop work on a connection. */
export class Stop extends Error {
  /** The length and header of the frame at fault. */
  header: Uint8Array | undefined = undefined;
  /** Fails the request of ours that is at fault, once those before it have completed. */
  blame: ((requests: RequestQueue) => void) | undefined = undefined;

  constructor(
    readonly end: ConnectionEnd,
    /** What to send in a Terminate, if the peer is to get one. */
    readonly terminate?: number,
    /** The ticket of the peer's request that failed, if one did. */
    readonly culprit?: number,
  ) {
    super(end.detail);
  }
}

/** The peer broke the rules. `what` completes "the peer sent". */
export function violation(cause: number, what: string, culprit?: number): Stop {
  return new Stop({ reason: 'broken', detail: `the peer sent ${what}` }, cause, culprit);
}

export function detachedMemory(culprit?: number): Stop {
  const detail = 'the buffer of a posted operation was detached';
  const stop = new Stop({ reason: 'broken', detail }, Cause.localFailure, culprit);
  stop.blame = (requests) => requests.failDetached();
  return stop;
}

export function readCause(view: DataView, at: number): number {
  const cause = view.getUint16(at);
  if ((view.getUint8(at + 2) & SIW_FLAGS) === 0) return cause;
  // On a little-endian machine siw has its bit fields the wrong way round.
  return ((cause & 0x0f00) << 4) | ((cause & 0xf000) >> 4) | (cause & 0xff);
}

function isProtectionError(cause: number): boolean {
  return cause >> 8 === Cause.badKey >> 8 || cause >> 8 === Cause.badTaggedKey >> 8;
}

export function statusOf(cause: number): CompletionStatus {
  return isProtectionError(cause) ? 'remote-access' : 'remote-responder';
}

/** The peer sent a Terminate. */
export function terminated(view: DataView, at: number): Stop {
  const meaning = MEANINGS.get(readCause(view, at)) ?? 'an error';
  const raw = view.getUint32(at).toString(16).padStart(8, '0');
  return new Stop({ reason: 'broken', detail: `the peer reported ${meaning} (Terminate ${raw})` });
}
