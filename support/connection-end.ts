/** Why a connection ended, and the error that reports it. */
import { DatError, type DatErrorCode, type EndReason, type ResolutionStep } from './errors.js';
import { describeFull } from './server-full.js';

export interface ConnectionEnd {
  readonly reason: EndReason;
  /** What happened, as a clause for a person: "the peer reset the connection". */
  readonly detail: string;
  /** The underlying error. If nobody listens on the peer's port, its `code` is `'ECONNREFUSED'`. */
  readonly cause?: unknown;
  /** The private data of the peer's reject. */
  readonly privateData?: Uint8Array;
}

const REASONS: Record<EndReason, [DatErrorCode, summary: string]> = {
  disconnected: ['DAT_CONNECTION_EVENT_DISCONNECTED', 'ended'],
  broken: ['DAT_CONNECTION_EVENT_BROKEN', 'broke'],
  'peer-rejected': ['DAT_CONNECTION_EVENT_PEER_REJECTED', 'was rejected'],
  'non-peer-rejected': ['DAT_CONNECTION_EVENT_NON_PEER_REJECTED', 'was refused'],
  unreachable: ['DAT_CONNECTION_EVENT_UNREACHABLE', 'could not be made'],
  'timed-out': ['DAT_TIMEOUT_EXPIRED', 'timed out'],
  'accept-error': ['DAT_CONNECTION_EVENT_ACCEPT_COMPLETION_ERROR', 'could not be accepted'],
};

/**
 * If the private data of a reject reports a full server (see server-full.ts), returns `end` with
 * that as its `detail`, and without the private data.
 */
export function explainIfFull(end: ConnectionEnd): ConnectionEnd {
  const detail = end.reason === 'peer-rejected' ? describeFull(end.privateData) : undefined;
  return detail === undefined ? end : { ...end, detail, privateData: new Uint8Array(0) };
}

/** How an attempt ends when one of its steps on this host throws `cause`. */
export function unreachableBecause(cause: unknown): ConnectionEnd {
  return { reason: 'unreachable', detail: (cause as Error).message, cause };
}

/** Returns the error that reports `end`. `peer` names the other side in the message. */
export function connectionError(
  end: ConnectionEnd,
  peer: string | undefined,
  step?: ResolutionStep,
): DatError {
  const { reason, detail, cause, privateData } = end;
  const [code, summary] = REASONS[reason];
  const subject = peer === undefined ? 'The connection' : `The connection with ${peer}`;
  return new DatError(code, `${subject} ${summary}: ${detail}`, {
    reason,
    step,
    cause,
    privateData: privateData && Uint8Array.from(privateData),
  });
}
