import { SystemError } from './system-error.js';

/** How an operation ended: DAT's `DAT_DTO_COMPLETION_STATUS`. */
export type CompletionStatus =
  | 'success'
  | 'flushed'
  | 'local-length'
  | 'local-endpoint'
  | 'local-protection'
  | 'bad-response'
  | 'remote-access'
  | 'remote-responder'
  | 'transport'
  | 'receiver-not-ready'
  | 'bind-failed';

/** Why a connection, or an attempt at one, ended. */
export type EndReason =
  | 'disconnected'
  | 'broken'
  | 'peer-rejected'
  | 'non-peer-rejected'
  | 'unreachable'
  | 'timed-out'
  | 'accept-error';

/** The two steps before a connect: `rdma_resolve_addr` and `rdma_resolve_route`. */
export type ResolutionStep = 'address' | 'route';

/** The DAT name of a return value, a completion status or a connection event. */
export type DatErrorCode =
  | 'DAT_ABORT'
  | 'DAT_CONN_QUAL_IN_USE'
  | 'DAT_INSUFFICIENT_RESOURCES'
  | 'DAT_INTERNAL_ERROR'
  | 'DAT_INVALID_ADDRESS'
  | 'DAT_INVALID_HANDLE'
  | 'DAT_INVALID_PARAMETER'
  | 'DAT_INVALID_STATE'
  | 'DAT_LENGTH_ERROR'
  | 'DAT_MODEL_NOT_SUPPORTED'
  | 'DAT_PRIVILEGES_VIOLATION'
  | 'DAT_PROTECTION_VIOLATION'
  | 'DAT_PROVIDER_ALREADY_REGISTERED'
  | 'DAT_PROVIDER_IN_USE'
  | 'DAT_PROVIDER_NOT_FOUND'
  | 'DAT_QUEUE_FULL'
  | 'DAT_TIMEOUT_EXPIRED'
  | 'DAT_DTO_ERR_FLUSHED'
  | 'DAT_DTO_ERR_LOCAL_LENGTH'
  | 'DAT_DTO_ERR_LOCAL_EP'
  | 'DAT_DTO_ERR_LOCAL_PROTECTION'
  | 'DAT_DTO_ERR_BAD_RESPONSE'
  | 'DAT_DTO_ERR_REMOTE_ACCESS'
  | 'DAT_DTO_ERR_REMOTE_RESPONDER'
  | 'DAT_DTO_ERR_TRANSPORT'
  | 'DAT_DTO_ERR_RECEIVER_NOT_READY'
  | 'DAT_RMR_OPERATION_FAILED'
  | 'DAT_CONNECTION_EVENT_ACCEPT_COMPLETION_ERROR'
  | 'DAT_CONNECTION_EVENT_BROKEN'
  | 'DAT_CONNECTION_EVENT_DISCONNECTED'
  | 'DAT_CONNECTION_EVENT_NON_PEER_REJECTED'
  | 'DAT_CONNECTION_EVENT_PEER_REJECTED'
  | 'DAT_CONNECTION_EVENT_UNREACHABLE';

export interface DatErrorDetails {
  /** The error underneath. For a failed native call it has `code`, `errno` and `syscall`. */
  cause?: unknown;
  status?: CompletionStatus;
  reason?: EndReason;
  step?: ResolutionStep;
  privateData?: Uint8Array;
}

/**
 * The error class for every failure in this package. Match on `code`; the message is for people.
 */
export class DatError extends Error {
  readonly code: DatErrorCode;
  /** For a failed operation: its completion status. */
  declare readonly status?: CompletionStatus;
  /** For a connection that failed or ended: why. */
  declare readonly reason?: EndReason;
  /** For a route that could not be resolved: the step that failed. */
  declare readonly step?: ResolutionStep;
  /** For a rejected connection: what the peer sent with its refusal. */
  declare readonly privateData?: Uint8Array;
  /**
   * For a call that timed out or was aborted after it had begun: a promise of the result that the
   * call would have had. The call's memory is in use until this promise settles.
   */
  declare readonly completion?: Promise<unknown>;

  constructor(code: DatErrorCode, message: string, { cause, ...details }: DatErrorDetails = {}) {
    super(message, cause === undefined ? undefined : { cause });
    this.code = code;
    for (const [name, value] of Object.entries<unknown>(details)) {
      if (value !== undefined) Object.assign(this, { [name]: value });
    }
  }

  static {
    this.prototype.name = 'DatError';
  }
}

const CODE_OF_ERRNO: Partial<Record<string, DatErrorCode>> = {
  EINVAL: 'DAT_INVALID_PARAMETER',
  ENOMEM: 'DAT_INSUFFICIENT_RESOURCES',
  ENOBUFS: 'DAT_INSUFFICIENT_RESOURCES',
  ENOSPC: 'DAT_INSUFFICIENT_RESOURCES',
  EMFILE: 'DAT_INSUFFICIENT_RESOURCES',
  ENFILE: 'DAT_INSUFFICIENT_RESOURCES',
  EACCES: 'DAT_PRIVILEGES_VIOLATION',
  EPERM: 'DAT_PRIVILEGES_VIOLATION',
  EADDRINUSE: 'DAT_CONN_QUAL_IN_USE',
  EADDRNOTAVAIL: 'DAT_INVALID_ADDRESS',
  EAFNOSUPPORT: 'DAT_INVALID_ADDRESS',
  ENETUNREACH: 'DAT_INVALID_ADDRESS',
  ENOTSUP: 'DAT_MODEL_NOT_SUPPORTED',
  EOPNOTSUPP: 'DAT_MODEL_NOT_SUPPORTED',
  ETIMEDOUT: 'DAT_TIMEOUT_EXPIRED',
};

/** Wraps whatever went wrong while trying to do `action`, such as "listen on port 80". */
export function toDatError(action: string, cause: unknown): DatError {
  if (cause instanceof DatError) return cause;
  const code = cause instanceof SystemError ? CODE_OF_ERRNO[cause.code] : undefined;
  const detail = cause instanceof Error ? cause.message : String(cause);
  return new DatError(code ?? 'DAT_INTERNAL_ERROR', `Could not ${action}: ${detail}`, { cause });
}

/** Runs `steps`, and wraps any failure as "Could not <action>". */
export function attempt<Result>(action: string, steps: () => Result): Result {
  try {
    return steps();
  } catch (error) {
    throw toDatError(action, error);
  }
}

/** The error of a call that is made after an orderly end or close. */
export function disconnectedError(message: string): DatError {
  return new DatError('DAT_CONNECTION_EVENT_DISCONNECTED', message, { reason: 'disconnected' });
}
