/**
 * An RDMA read, write or atomic on a peer's region, posted just ahead of a message: Linux's
 * `rm_rdma_op` and `rm_atomic_op`.
 *
 *     queued --post--> posted --completion--> succeeded
 *                        |                        ^
 *                        +---> completed ---------+  when its message is acknowledged
 *
 * Any state but `succeeded` can lead to `failed`.
 */
import { type CompletionStatus, DatError, type Endpoint, RemoteSegment } from '../../dat/index.js';
import { markPeerError } from '../../runtime/peer-errors.js';
import { Pending } from '../../runtime/pending.js';
import {
  acquireSegment,
  type CachedSegment,
  type RegistrationCache,
} from '../common/registration-cache.js';
import { reportUnhandled } from './counters.js';
import type { Fragment } from './fragment-pool.js';

const ATOMIC_SIZE = 8;

export type Action =
  | { readonly kind: 'read' | 'write'; readonly local: Uint8Array }
  | { readonly kind: 'fetch-add'; readonly add: bigint | number }
  | {
      readonly kind: 'compare-swap';
      readonly compare: bigint | number;
      readonly swap: bigint | number;
    };

/**
 * How an operation ended, like the status of `RDS_CMSG_RDMA_STATUS`. After `'dropped'`, nobody can
 * tell whether it took effect.
 */
export type OperationStatus = 'success' | 'remote-access' | 'cancelled' | 'dropped' | 'failed';

export const cookieOf = ({ address, key }: RemoteSegment): bigint => (address << 32n) | BigInt(key);

export class Operation {
  readonly remote: RemoteSegment;
  /**
   * The operation's promise, which resolves with the old value for an atomic. If the wait times out
   * or is aborted after the post, this is replaced by the promise behind `error.completion`.
   */
  outcome = Pending.watched<bigint | undefined>(false);
  /** Called with a failure that nobody handled. */
  onUnhandled: (error: DatError) => void = reportUnhandled;
  /** `'completed'` is for a write whose completion does not prove that it was placed, as on iWARP. */
  state: 'queued' | 'posted' | 'completed' | 'succeeded' | 'failed' = 'queued';
  private acknowledged = false;
  /** A cancellation that came while the operation was posted. It applies after the completion. */
  private cancellation: DatError | undefined = undefined;
  private local: CachedSegment | undefined = undefined;

  constructor(
    private readonly action: Action,
    cookie: bigint,
    offset: number,
    /** Whether the message that follows a read or an atomic is posted with `IBV_SEND_FENCE`. */
    readonly fence: boolean,
    private readonly notify: (status: OperationStatus) => void,
  ) {
    try {
      this.remote = RemoteSegment.from({
        address: (cookie >> 32n) + BigInt(offset),
        length: 'local' in action ? action.local.length : ATOMIC_SIZE,
        key: Number(BigInt.asUintN(32, cookie)),
      });
    } catch (error) {
      // The cookie came from the peer, so an address range that overflows is a peer error.
      throw markPeerError(error as DatError, reportUnhandled);
    }
  }

  /**
   * Posts the operation and returns `true`, or fails it and returns `false`. An atomic's result
   * goes to `scratch`. `cookie` is the work request's, not the RDS RDMA cookie.
   */
  post(endpoint: Endpoint, cache: RegistrationCache, scratch: Fragment, cookie: unknown): boolean {
    const { action, remote } = this;
    const result = scratch.segment(ATOMIC_SIZE);
    try {
      if (action.kind === 'fetch-add')
        endpoint.postFetchAdd(result, remote, action.add, { cookie });
      else if (action.kind === 'compare-swap') {
        endpoint.postCompareSwap(result, remote, action.compare, action.swap, { cookie });
      } else {
        const readOnly = action.kind === 'write';
        this.local = acquireSegment(cache, endpoint.zone, action.local, readOnly);
        if (action.kind === 'read') endpoint.postRead(this.local.segment, remote, { cookie });
        else endpoint.postWrite(this.local.segment, remote, { cookie });
      }
    } catch (error) {
      this.failAndReport(error as DatError, 'failed');
      return false;
    }
    this.state = 'posted';
    return true;
  }

  get waitsForResponse(): boolean {
    return this.action.kind !== 'write';
  }

  complete(status: CompletionStatus, scratch: Fragment, placed: boolean): void {
    if (status !== 'success') this.failWithStatus(status);
    else if (placed || this.waitsForResponse || this.acknowledged) {
      this.succeed('local' in this.action ? undefined : scratch.view.getBigUint64(0, true));
    } else {
      this.release();
      this.state = 'completed';
      if (this.cancellation !== undefined) this.cancel(this.cancellation);
    }
  }

  /** The peer has acknowledged the message that follows the operation, so a write has been placed. */
  acknowledge(): void {
    this.acknowledged = true;
    if (this.state === 'completed') this.succeed(undefined);
  }

  /**
   * Cancels the operation. If it is posted, the adapter may still access its memory, so the
   * cancellation is deferred until its completion.
   */
  cancel(error: DatError): void {
    if (this.state === 'posted') this.cancellation = error;
    else this.fail('cancelled', error);
  }

  /**
   * Fails the operation. Unless it had been cancelled, the error is reported if nobody handles it.
   */
  failAndReport(error: DatError, status: OperationStatus): void {
    const isAwaited = this.cancellation === undefined;
    this.fail(status, isAwaited ? markPeerError(error, this.onUnhandled) : error);
  }

  /**
   * Rejects the caller's promise with a timeout or an abort. Returns whether that cancelled the
   * operation; one that is posted goes on as the error's `completion`.
   */
  expire(error: DatError): boolean {
    if (this.state !== 'queued') {
      this.outcome = this.outcome.rejectInFlight(error, this.onUnhandled);
      return false;
    }
    this.end('cancelled');
    this.outcome.rejectExpired(error, this.onUnhandled);
    return true;
  }

  /**
   * Fails the operation with a completion's status. It is never reposted, since it may have taken
   * effect.
   */
  failWithStatus(status: CompletionStatus): void {
    const { kind } = this.action;
    if (status === 'remote-access') {
      const message =
        `The peer refused the ${kind}; check the cookie, the range and the access, ` +
        'and that the peer is still running';
      this.failAndReport(new DatError('DAT_DTO_ERR_REMOTE_ACCESS', message, { status }), status);
    } else if (status === 'flushed') {
      const message = `The link dropped during the ${kind}, which may or may not have taken effect`;
      this.failAndReport(new DatError('DAT_DTO_ERR_FLUSHED', message, { status }), 'dropped');
    } else {
      const message = `The ${kind} failed with the status '${status}'`;
      this.failAndReport(new DatError('DAT_DTO_ERR_TRANSPORT', message, { status }), 'failed');
    }
  }

  private succeed(value: bigint | undefined): void {
    this.release();
    this.state = 'succeeded';
    this.outcome.resolve(value);
    this.notify('success');
  }

  private fail(status: OperationStatus, error: DatError): void {
    if (this.state === 'succeeded' || this.state === 'failed') return;
    this.outcome.rejectHandled(error);
    this.end(status);
  }

  private end(status: OperationStatus): void {
    this.release();
    this.state = 'failed';
    this.notify(status);
  }

  private release(): void {
    this.local?.release();
    this.local = undefined;
  }
}
