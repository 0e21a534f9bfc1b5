/**
 * The options of each operation, and the `prepare*` functions, which check its arguments and fill
 * in a vacant slot. Each reads its options first: their getters may post or close, so they must run
 * before the state is checked and a slot is chosen. It sets the cookie last, so that a throw leaves
 * none in the slot.
 */
import { WorkFlag } from '../../provider/work.js';
import { markPeerError } from '../../runtime/peer-errors.js';
import type { WaitOptions } from '../../runtime/pending.js';
import {
  checkInteger,
  checkOptions,
  checkUint64,
  invalidParameter,
  unsupported,
} from '../../support/arguments.js';
import { RemoteSegment } from '../memory/remote-segment.js';
import type { LocalMemory } from '../memory/segment.js';
import type { Endpoint } from './endpoint.js';
import type { WorkQueue } from './work-queue.js';
import { Form, Mode, Report, type Work } from './work.js';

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
   * Queues no event: `DAT_COMPLETION_SUPPRESS_FLAG`. Of corked sends and writes, only the last makes
   * the device generate a completion. Receives do not have this option.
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

const ATOMIC_SIZE = 8;

export type WorkOptions = SendOptions & WriteOptions & ReportOptions;

/** Checks the names of a promise call's options, and returns a copy that has no getters. */
export function readPromiseOptions(
  call: PromiseCall,
  options: WorkOptions & WaitOptions,
): WorkOptions & WaitOptions {
  checkOptions(call, options, KNOWN_OPTIONS[call] as never[]);
  const { timeout, signal, cookie, fence, solicited, invalidate, immediate } = options;
  return { timeout, signal, cookie, fence, solicited, invalidate, immediate };
}

/** Reads the options that all requests have, but for the cookie, and returns their mode. */
export const modeOf = ({
  fence,
  suppress,
  unsignalled,
}: RequestOptions & ReportOptions): number => {
  // V8 tests for `true` much faster than for a truthy value.
  const isSuppressed = suppress === true || Boolean(suppress);
  const report = isSuppressed
    ? Report.suppressed
    : unsignalled
      ? Report.unsignalled
      : Report.signalled;
  return (report << Mode.reportShift) | (fence ? WorkFlag.fence : 0);
};

export function setMode(work: Work, mode: number, cookie: unknown): Work {
  work.flags = mode & Mode.flags;
  work.report = mode >> Mode.reportShift;
  work.cookie = cookie;
  return work;
}

export const receiveModeOf = (options: ReportOptions | undefined): number =>
  options?.unsignalled ? Report.unsignalled << Mode.reportShift : 0;

export const sendModeOf = (options: SendOptions & ReportOptions): number =>
  modeOf(options) | (options.solicited ? WorkFlag.solicited : 0);

export function prepareReceive(
  queue: WorkQueue,
  form: Form,
  sink: LocalMemory,
  options: CookieOptions | undefined,
): Work {
  return fillReceive(
    queue,
    form,
    sink,
    receiveModeOf(options as ReportOptions | undefined),
    options?.cookie,
  );
}

/** `prepareReceive`, once the options have been read. */
export function fillReceive(
  queue: WorkQueue,
  form: Form,
  sink: LocalMemory,
  mode: number,
  cookie: unknown,
): Work {
  const work = queue.prepare(form, 'receive', sink);
  work.arrival = undefined;
  return setMode(work, mode, cookie);
}

export function prepareSend(
  queue: WorkQueue,
  form: Form,
  source: LocalMemory,
  options: SendOptions | undefined,
): Work {
  const mode = options ? sendModeOf(options) : 0;
  return fillSend(queue, form, source, mode, options?.cookie, options?.invalidate);
}

/** `prepareSend`, once the options have been read. */
export function fillSend(
  queue: WorkQueue,
  form: Form,
  source: LocalMemory,
  mode: number,
  cookie: unknown,
  invalidate: RemoteSegment | undefined,
): Work {
  const work = queue.prepare(form, 'send', source);
  if (invalidate !== undefined) mode |= setInvalidate(work, invalidate);
  return setMode(work, mode, cookie);
}

/** Checks the segment to invalidate, and stores its key. Returns the `WorkFlag` for it. */
function setInvalidate(work: Work, invalidate: RemoteSegment): number {
  const { name, attributes } = work.endpoint.adapter;
  if (!attributes.endpointWindows) {
    throw unsupported(name, 'sends that invalidate', 'endpointWindows');
  }
  if (!(invalidate instanceof RemoteSegment)) {
    throw invalidParameter('invalidate', 'a RemoteSegment', invalidate);
  }
  work.remoteKey = invalidate.keyWord;
  return WorkFlag.invalidate;
}

/** Checks and stores the immediate data. Returns the `WorkFlag` for it. */
export function setImmediateData(work: Work, immediate: number): number {
  work.immediate = checkInteger('immediate', immediate, 0, 0xffff_ffff) | 0;
  return WorkFlag.immediate;
}

export function prepareWrite(
  queue: WorkQueue,
  form: Form,
  source: LocalMemory,
  target: RemoteSegment,
  options: WriteOptions | undefined,
): Work {
  let cookie, immediate, solicited;
  let mode = 0;
  if (options) {
    ({ cookie, immediate, solicited } = options);
    mode = modeOf(options);
  }
  const work = queue.prepare(form, 'write', source);
  work.setRemote(target);
  if (immediate !== undefined) {
    checkImmediateData(work.endpoint);
    mode |= setImmediateData(work, immediate) | (solicited ? WorkFlag.solicited : 0);
  }
  return setMode(work, mode, cookie);
}

export function prepareRead(
  queue: WorkQueue,
  form: Form,
  sink: LocalMemory,
  source: RemoteSegment,
  options: RequestOptions | undefined,
): Work {
  const cookie = options?.cookie;
  const mode = options ? modeOf(options) : 0;
  const maxSegments = Math.min(queue.maxSegments, queue.zone.adapter.attributes.maxReadSegments);
  const work = queue.prepare(form, 'read', sink, maxSegments);
  checkReads(work.endpoint);
  work.setRemote(source);
  return setMode(work, mode, cookie);
}

export function prepareAtomic(
  queue: WorkQueue,
  form: Form,
  result: LocalMemory,
  target: RemoteSegment,
  values: { readonly add: unknown } | { readonly compare: unknown; readonly swap: unknown },
  options: RequestOptions | undefined,
): Work {
  const cookie = options?.cookie;
  const mode = options ? modeOf(options) : 0;
  const work = queue.prepare(form, 'add' in values ? 'fetch-add' : 'compare-swap', result, 1);
  checkAtomics(work.endpoint);
  if (work.length !== ATOMIC_SIZE) {
    throw invalidParameter("The length of an atomic's result", `${ATOMIC_SIZE}`, work.length);
  }
  work.setRemote(target);
  if ((work.remoteAddressLow & (ATOMIC_SIZE - 1)) !== 0) {
    throw invalidParameter("An atomic's address", `a multiple of ${ATOMIC_SIZE}`, target.address);
  }
  if ('add' in values) work.operand = checkUint64('The value to add', values.add);
  else {
    work.compare = checkUint64('The value to compare', values.compare);
    work.operand = checkUint64('The value to swap in', values.swap);
  }
  if (form === Form.promise) work.finish = withOldValue;
  return setMode(work, mode, cookie);
}

/** Returns the value of an atomic's promise. */
function withOldValue(work: Work): object | undefined {
  const { region, offset } = work.firstSpan;
  if (work.status !== 'success' || region.view.length === 0) return undefined;
  const result = new DataView(region.view.buffer, region.view.byteOffset + offset, ATOMIC_SIZE);
  return { ...work.toEvent(), value: result.getBigUint64(0, true) };
}

function checkImmediateData(endpoint: Endpoint): void {
  if (endpoint.connection.info?.immediateData !== false) return;
  const { immediateData } = endpoint.adapter.attributes;
  throw lacks(endpoint, 'immediate data', 'immediateData', immediateData);
}

function checkReads(endpoint: Endpoint): void {
  if (endpoint.connection.info?.maxReadsOut !== 0) return;
  const weAllow = endpoint.queues.setup.limits.maxReadsOut > 0;
  throw lacks(endpoint, 'reads or atomics: one side allows none', 'maxReadsOut', weAllow);
}

function checkAtomics(endpoint: Endpoint): void {
  if (endpoint.connection.info?.atomics === false) {
    throw lacks(endpoint, 'atomics', 'atomics', endpoint.adapter.attributes.atomics);
  }
  checkReads(endpoint);
}

/**
 * Returns the error for a feature that the connection lacks. If this side has the feature
 * (`weHaveIt`), the peer declined it, so the error is marked as a peer error.
 */
function lacks(endpoint: Endpoint, feature: string, attribute: string, weHaveIt: boolean): Error {
  const error = unsupported('This connection', feature, attribute);
  return weHaveIt ? markPeerError(error, endpoint.connection.breakOnUnhandled()) : error;
}
