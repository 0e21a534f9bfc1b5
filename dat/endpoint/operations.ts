/** Each `describe*` function checks an operation's arguments, and fills in its work request. */
import { WorkFlag } from '../../provider/work.js';
import {
  checkInteger,
  checkUint64,
  invalidParameter,
  unsupported,
} from '../../support/arguments.js';
import { RemoteSegment } from '../memory/remote-segment.js';
import type { LocalMemory } from '../memory/segment.js';
import { Report, type Work } from './work.js';

export interface CookieOptions {
  /** Any value, as the `wr_id`. It comes back in the completion, and never leaves the process. */
  readonly cookie?: unknown;
}

export interface RequestOptions extends CookieOptions {
  /** Starts only when earlier reads and atomics have completed: `IBV_SEND_FENCE`. */
  readonly fence?: boolean;
}

export interface SendOptions extends RequestOptions {
  /** Wakes the peer even if its dispatcher has `notify: 'solicited'`: `IBV_SEND_SOLICITED`. */
  readonly solicited?: boolean;
  /**
   * Revokes this segment's key at the peer, which must have bound it for this endpoint alone:
   * `dat_ep_post_send_with_invalidate`, `IBV_WR_SEND_WITH_INV`.
   */
  readonly invalidate?: RemoteSegment;
}

export interface WriteOptions extends RequestOptions {
  /**
   * 32 bits that complete one of the peer's receives once the data is in place:
   * `dat_ib_post_rdma_write_immed`, `IBV_WR_RDMA_WRITE_WITH_IMM`.
   */
  readonly immediate?: number;
  /** Like `SendOptions.solicited`. It has an effect only with `immediate`. */
  readonly solicited?: boolean;
}

/** How a posted operation's success is reported. A failure always queues an event, and notifies. */
export interface ReportOptions {
  /**
   * Queues no event: `DAT_COMPLETION_SUPPRESS_FLAG`. The device still generates a completion, which
   * the endpoint drops. Receives do not have this option.
   */
  readonly suppress?: boolean;
  /**
   * Queues the event, but wakes no wait, subscriber or notification object:
   * `DAT_COMPLETION_UNSIGNALLED_FLAG`.
   */
  readonly unsignalled?: boolean;
}

const WAIT = ['cookie', 'timeout', 'signal'];

/**
 * The options that each promise-returning call accepts. `postSend` and its like ignore unknown
 * options, since checking for them is slow.
 */
export const KNOWN_OPTIONS = {
  receive: WAIT,
  send: [...WAIT, 'fence', 'solicited', 'invalidate'],
  'a datagram': [...WAIT, 'immediate'],
  write: [...WAIT, 'fence', 'solicited', 'immediate'],
  read: [...WAIT, 'fence'],
  fetchAdd: [...WAIT, 'fence'],
  compareSwap: [...WAIT, 'fence'],
  bind: [...WAIT, 'fence', 'access'],
  unbind: [...WAIT, 'fence'],
};

export type PromiseCall = keyof typeof KNOWN_OPTIONS;

export const ATOMIC_SIZE = 8;

export type WorkOptions = SendOptions & WriteOptions & ReportOptions;

/** The copy that `readWorkOptions` returns. It is reused, so that a post allocates nothing. */
const scratch: { -readonly [Name in keyof WorkOptions]: WorkOptions[Name] } = {
  cookie: undefined,
  fence: undefined,
  solicited: undefined,
  invalidate: undefined,
  immediate: undefined,
  suppress: undefined,
  unsignalled: undefined,
};

/**
 * Copies an operation's options. That runs their getters, which may post or close, so it must come
 * before the state is checked and a slot is chosen. All calls share one copy, so no user code may
 * run until the work request has been filled in.
 */
export function readWorkOptions(options: WorkOptions | undefined): WorkOptions | undefined {
  if (!options) return undefined;
  const { cookie, fence, solicited, invalidate, immediate, suppress, unsignalled } = options;
  scratch.cookie = cookie;
  scratch.fence = fence;
  scratch.solicited = solicited;
  scratch.invalidate = invalidate;
  scratch.immediate = immediate;
  scratch.suppress = suppress;
  scratch.unsignalled = unsignalled;
  return scratch;
}

/** Moves the cookie to the work request. Left in `scratch`, it could not be garbage-collected. */
function takeCookie(work: Work, options: CookieOptions): void {
  work.cookie = options.cookie;
  scratch.cookie = undefined;
}

export function describeReceive(
  work: Work,
  sink: LocalMemory,
  options: (CookieOptions & ReportOptions) | undefined,
): void {
  work.setLocal(sink, true);
  work.operation = 'receive';
  work.report = options?.unsignalled ? Report.unsignalled : Report.signalled;
  if (options) takeCookie(work, options);
}

/**
 * Sets the fields that all requests have: flags, report mode and cookie. Call it after every check,
 * so that a throw leaves no cookie in the slot.
 */
export function describeRequest(
  work: Work,
  flags: number,
  options: (RequestOptions & ReportOptions) | undefined,
): void {
  work.flags = flags;
  work.report = Report.signalled;
  if (!options) return;
  takeCookie(work, options);
  if (options.fence || options.suppress || options.unsignalled) applyOptions(work, options);
}

function applyOptions(work: Work, options: RequestOptions & ReportOptions): void {
  if (options.fence) work.flags |= WorkFlag.fence;
  if (options.suppress) work.report = Report.suppressed;
  else if (options.unsignalled) work.report = Report.unsignalled;
}

export function describeSend(
  work: Work,
  source: LocalMemory,
  options: SendOptions | undefined,
): void {
  work.setLocal(source, false);
  work.operation = 'send';
  const plain = !options || (options.solicited === undefined && options.invalidate === undefined);
  describeRequest(work, plain ? 0 : describeSendOptions(work, options), options);
}

/** Checks `invalidate` and stores its key. Returns the `WorkFlag` bits for both options. */
function describeSendOptions(work: Work, { solicited, invalidate }: SendOptions): number {
  const flags = solicited ? WorkFlag.solicited : 0;
  if (invalidate === undefined) return flags;
  const { name, attributes } = work.endpoint.adapter;
  if (!attributes.endpointWindows) {
    throw unsupported(name, 'sends that invalidate', 'endpointWindows');
  }
  if (!(invalidate instanceof RemoteSegment)) {
    throw invalidParameter('invalidate', 'a RemoteSegment', invalidate);
  }
  work.remoteKey = invalidate.keyWord;
  return flags | WorkFlag.invalidate;
}

export function describeWrite(
  work: Work,
  source: LocalMemory,
  target: RemoteSegment,
  options: WriteOptions | undefined,
): void {
  work.setLocal(source, false);
  work.setRemote(target);
  work.operation = 'write';
  let flags = 0;
  if (options?.immediate !== undefined) {
    work.immediate = checkInteger('immediate', options.immediate, 0, 0xffff_ffff) | 0;
    flags = options.solicited ? WorkFlag.immediate | WorkFlag.solicited : WorkFlag.immediate;
  }
  describeRequest(work, flags, options);
}

export function describeRead(
  work: Work,
  sink: LocalMemory,
  source: RemoteSegment,
  maxSegments: number,
  options: RequestOptions | undefined,
): void {
  work.setLocal(sink, true, maxSegments);
  work.setRemote(source);
  work.operation = 'read';
  describeRequest(work, 0, options);
}

export function describeAtomic(
  work: Work,
  result: LocalMemory,
  target: RemoteSegment,
  values: { readonly add: unknown } | { readonly compare: unknown; readonly swap: unknown },
  options: RequestOptions | undefined,
): void {
  work.setLocal(result, true, 1);
  if (work.length !== ATOMIC_SIZE) {
    throw invalidParameter("The length of an atomic's result", `${ATOMIC_SIZE}`, work.length);
  }
  work.setRemote(target);
  if ((work.remoteAddressLow & (ATOMIC_SIZE - 1)) !== 0) {
    throw invalidParameter("An atomic's address", `a multiple of ${ATOMIC_SIZE}`, target.address);
  }
  if ('add' in values) {
    work.operation = 'fetch-add';
    work.operand = checkUint64('The value to add', values.add);
  } else {
    work.operation = 'compare-swap';
    work.compare = checkUint64('The value to compare', values.compare);
    work.operand = checkUint64('The value to swap in', values.swap);
  }
  describeRequest(work, 0, options);
}
