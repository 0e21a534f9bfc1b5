/** The errors for work requests that did not succeed. */
import type { Operation } from '../../provider/work.js';
import { type CompletionStatus, DatError, type DatErrorCode } from '../../support/errors.js';

export type FailedStatus = Exclude<CompletionStatus, 'success'>;

const STATUSES: Record<FailedStatus, [DatErrorCode, meaning: string]> = {
  flushed: ['DAT_DTO_ERR_FLUSHED', 'it was flushed'],
  'local-length': [
    'DAT_DTO_ERR_LOCAL_LENGTH',
    'the message was longer than the memory posted for it; post larger receives',
  ],
  'local-endpoint': [
    'DAT_DTO_ERR_LOCAL_EP',
    'the adapter could not carry it out; for a receive, the message may have been too long',
  ],
  'local-protection': ['DAT_DTO_ERR_LOCAL_PROTECTION', 'the adapter could not use its memory'],
  'bad-response': ['DAT_DTO_ERR_BAD_RESPONSE', "the peer's answer did not match the request"],
  'remote-access': [
    'DAT_DTO_ERR_REMOTE_ACCESS',
    'the peer refused it; check the key, the range and the privileges of the remote segment, ' +
      'and that the peer is still running',
  ],
  'remote-responder': [
    'DAT_DTO_ERR_REMOTE_RESPONDER',
    "the peer could not carry it out; for a send, the peer's receive may be too short",
  ],
  transport: ['DAT_DTO_ERR_TRANSPORT', 'the peer could not be reached'],
  'receiver-not-ready': [
    'DAT_DTO_ERR_RECEIVER_NOT_READY',
    'the peer had no receive posted; post receives before connecting or accepting',
  ],
  'bind-failed': ['DAT_RMR_OPERATION_FAILED', 'the adapter refused it'],
};

/** Returns a clause for the error of the broken connection: "a write failed because …". */
export function describeFailure(operation: Operation, status: FailedStatus): string {
  return `a ${operation} failed because ${STATUSES[status][1]}`;
}

/**
 * Returns the error with which an operation's promise rejects. `end` is the connection's error,
 * which explains a flush.
 */
export function workError(
  operation: Operation,
  status: FailedStatus,
  end: DatError | undefined,
): DatError {
  const [code, meaning] = STATUSES[status];
  if (status !== 'flushed' || end === undefined) {
    return new DatError(code, `The ${operation} failed: ${meaning}`, { status });
  }
  const message = `The ${operation} was flushed. ${end.message}`;
  return new DatError(code, message, { status, reason: end.reason, cause: end });
}

export function noDispatcher(option: 'requests' | 'receives'): DatError {
  return new DatError(
    'DAT_INVALID_STATE',
    `The endpoint has no ${option} dispatcher for a post to complete on; ` +
      'give it one, or use the promise calls',
  );
}
