/** Translates work completion statuses and rdma_cm errors to the provider contract's terms. */
import { CmEventType } from '../../ffi/rdma/rdmacm.js';
import { WcStatus } from '../../ffi/rdma/verbs.js';
import type { ConnectionEnd } from '../../support/connection-end.js';
import type { CompletionStatus } from '../../support/errors.js';
import { Errno, SystemError } from '../../support/system-error.js';
import type { CmEvent } from './cm.js';

const COMPLETION_STATUSES: Partial<Record<number, CompletionStatus>> = {
  [WcStatus.IBV_WC_WR_FLUSH_ERR]: 'flushed',
  [WcStatus.IBV_WC_LOC_LEN_ERR]: 'local-length',
  [WcStatus.IBV_WC_LOC_QP_OP_ERR]: 'local-endpoint',
  [WcStatus.IBV_WC_LOC_PROT_ERR]: 'local-protection',
  [WcStatus.IBV_WC_LOC_ACCESS_ERR]: 'local-protection',
  [WcStatus.IBV_WC_MW_BIND_ERR]: 'bind-failed',
  [WcStatus.IBV_WC_BAD_RESP_ERR]: 'bad-response',
  [WcStatus.IBV_WC_REM_ACCESS_ERR]: 'remote-access',
  [WcStatus.IBV_WC_REM_INV_REQ_ERR]: 'remote-responder',
  [WcStatus.IBV_WC_REM_OP_ERR]: 'remote-responder',
  [WcStatus.IBV_WC_REM_ABORT_ERR]: 'remote-responder',
  [WcStatus.IBV_WC_RNR_RETRY_EXC_ERR]: 'receiver-not-ready',
};

export function completionStatusOf(status: number): CompletionStatus {
  return COMPLETION_STATUSES[status] ?? 'transport';
}

/** The InfiniBand CM's reject reason when nobody listens on the port. */
const INVALID_SERVICE_ID = 8;
/** The InfiniBand CM's reject reason when the listener called `rdma_reject`. */
const CONSUMER_REJECT = 28;

const NOBODY_LISTENS = 'nobody is listening on that port';

function nobodyListens(): ConnectionEnd {
  const cause = new SystemError('rdma_connect', Errno.ECONNREFUSED);
  return { reason: 'non-peer-rejected', detail: NOBODY_LISTENS, cause };
}

function rejectionOf({
  status,
  privateData,
}: Pick<CmEvent, 'status' | 'privateData'>): ConnectionEnd {
  // Some iWARP devices report `rdma_reject` as ECONNREFUSED, like a closed port. Only private data
  // tells the two apart.
  const byConsumer =
    status === CONSUMER_REJECT ||
    status === -Errno.ECONNRESET ||
    (status === -Errno.ECONNREFUSED && privateData.length > 0);
  if (byConsumer) return { reason: 'peer-rejected', detail: 'the peer rejected it', privateData };
  if (status === INVALID_SERVICE_ID || status === -Errno.ECONNREFUSED) return nobodyListens();
  const detail = `the peer's connection manager refused it with reason ${status}`;
  return { reason: 'non-peer-rejected', detail };
}

/**
 * Returns how this event ends an attempt to connect from `source`, or `undefined` if it does not.
 */
export function connectFailureOf(
  event: Pick<CmEvent, 'type' | 'status' | 'privateData'>,
  source: string,
): ConnectionEnd | undefined {
  const cause = event.status < 0 ? new SystemError('rdma_cm', event.status) : undefined;
  const code = cause?.code ?? `status ${event.status}`;
  switch (event.type) {
    case CmEventType.RDMA_CM_EVENT_ADDR_ERROR:
      return { reason: 'unreachable', detail: `${source} cannot find that host (${code})`, cause };
    case CmEventType.RDMA_CM_EVENT_ROUTE_ERROR:
      return { reason: 'unreachable', detail: `${source} has no route to it (${code})`, cause };
    case CmEventType.RDMA_CM_EVENT_UNREACHABLE:
      return event.status === -Errno.ETIMEDOUT
        ? { reason: 'timed-out', detail: 'the peer did not answer', cause }
        : { reason: 'unreachable', detail: `${source} cannot reach it (${code})`, cause };
    case CmEventType.RDMA_CM_EVENT_REJECTED:
      return rejectionOf(event);
    case CmEventType.RDMA_CM_EVENT_CONNECT_ERROR:
    case CmEventType.RDMA_CM_EVENT_DISCONNECTED:
      return { reason: 'non-peer-rejected', detail: `the handshake failed (${code})`, cause };
    default:
      return undefined;
  }
}

/**
 * Maps the SIDR status of a rejected lookup, which arrives as UNREACHABLE, to a CM reject reason.
 */
const SIDR_REASONS: Partial<Record<number, number>> = { 1: INVALID_SERVICE_ID, 2: CONSUMER_REJECT };

/** Like `connectFailureOf`, for a service lookup. */
export function lookupFailureOf(event: CmEvent, source: string): ConnectionEnd | undefined {
  const refused = event.type === CmEventType.RDMA_CM_EVENT_UNREACHABLE;
  const status = refused ? SIDR_REASONS[event.status] : undefined;
  return status === undefined ? connectFailureOf(event, source) : rejectionOf({ ...event, status });
}

const UNREACHABLE_CODES = [
  'ENETUNREACH',
  'EHOSTUNREACH',
  'ENETDOWN',
  'ENODEV',
  'EADDRNOTAVAIL',
  'EADDRINUSE',
];

/** Like `connectFailureOf`, for an rdma_cm call that failed synchronously. */
export function connectErrorOf(cause: unknown, source: string): ConnectionEnd {
  const code = cause instanceof SystemError ? cause.code : '';
  if (code === 'ECONNREFUSED')
    return { reason: 'non-peer-rejected', detail: NOBODY_LISTENS, cause };
  const detail = `${(cause as Error).message}, from ${source}`;
  if (code === 'ETIMEDOUT') return { reason: 'timed-out', detail, cause };
  const reason = UNREACHABLE_CODES.includes(code) ? 'unreachable' : 'non-peer-rejected';
  return { reason, detail, cause };
}
