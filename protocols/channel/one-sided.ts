/** Checks the arguments of a channel's `read` and `write`, and starts them. */
import { DatError, RemoteSegment, type WaitOptions } from '../../dat/index.js';
import { engine } from '../../runtime/engine.js';
import { checkWait, WAIT_OPTIONS } from '../../runtime/pending.js';
import {
  bytesOf,
  checkInteger,
  checkView,
  invalidParameter,
  readOptions,
} from '../../support/arguments.js';
import { OneSidedCall, type Range, Ranges, type Session } from '../messaging/index.js';

export interface WriteOptions extends WaitOptions {
  /** Where to start in the peer's memory, in bytes; 0 by default. */
  readonly offset?: number;
  /** Several parts of the peer's memory, in place of `offset`. Their local bytes are contiguous. */
  readonly ranges?: readonly Range[];
  /** Called as bytes have moved, at least once for each 2 MiB. What it throws fails the call. */
  readonly onProgress?: (done: number, total: number) => void;
}

export interface ReadOptions extends WriteOptions {
  /** Where to put the bytes. By default they get a new buffer. */
  readonly into?: ArrayBufferView;
  /** How many bytes to read. By default as many as `into` holds, or else all after `offset`. */
  readonly length?: number;
}

const WRITE_OPTIONS = ['offset', 'ranges', 'onProgress', ...WAIT_OPTIONS] as const;
const READ_OPTIONS = [...WRITE_OPTIONS, 'into', 'length'] as const;

export function read(
  session: Session,
  source: RemoteSegment,
  given: ReadOptions,
): Promise<Uint8Array> {
  const options = readOptions('read', given, READ_OPTIONS);
  const into = options.into === undefined ? undefined : checkView('into', options.into);
  const ranges = rangesOf(source, options, into?.byteLength);
  const { total } = ranges;
  if (into !== undefined && checkView('into', into).byteLength < total) {
    throw new DatError('DAT_LENGTH_ERROR', `${total} bytes do not fit into ${into.byteLength}`);
  }
  const local = into ? new Uint8Array(into.buffer, into.byteOffset, total) : allocate(total);
  const call = new OneSidedCall(false, local, source, ranges);
  call.isPrivate = into === undefined;
  return start(session, call, 'The read', options) as Promise<Uint8Array>;
}

export function write(
  session: Session,
  data: ArrayBufferView,
  target: RemoteSegment,
  given: WriteOptions,
): Promise<void> {
  const options = readOptions('write', given, WRITE_OPTIONS);
  const local = bytesOf(checkView('data', data));
  const ranges = rangesOf(target, options, local.length);
  if (ranges.total !== local.length) {
    const message = `The ranges have ${ranges.total} bytes in all, but the data has ${local.length}`;
    throw new DatError('DAT_LENGTH_ERROR', message);
  }
  const call = new OneSidedCall(true, local, target, ranges);
  return start(session, call, 'The write', options) as Promise<void>;
}

/** The length may be the peer's, so one that cannot be allocated must be an ordinary error. */
function allocate(length: number): Uint8Array {
  try {
    return new Uint8Array(length);
  } catch (cause) {
    const message = `${length} bytes do not fit into a new buffer; read them in parts`;
    throw new DatError('DAT_LENGTH_ERROR', message, { cause });
  }
}

function rangesOf(remote: RemoteSegment, options: ReadOptions, localLength?: number): Ranges {
  if (!(remote instanceof RemoteSegment)) {
    throw invalidParameter('Remote memory', 'a RemoteSegment', remote);
  }
  const { ranges, offset = 0 } = options;
  if (ranges === undefined) {
    checkInteger('offset', offset, 0, Number.MAX_SAFE_INTEGER);
    const length = options.length ?? localLength ?? Math.max(remote.length - offset, 0);
    return new Ranges([{ offset, length }], remote.length);
  }
  if (options.offset === undefined && options.length === undefined) {
    return new Ranges(ranges, remote.length);
  }
  throw new DatError('DAT_INVALID_PARAMETER', 'Give either ranges, or an offset and a length');
}

function start(
  session: Session,
  call: OneSidedCall,
  what: string,
  options: WriteOptions,
): Promise<unknown> {
  const { onProgress, timeout, signal } = options;
  if (onProgress !== undefined && typeof onProgress !== 'function') {
    throw invalidParameter('onProgress', 'a function', onProgress);
  }
  checkWait(what, options);
  const remoteAccess = session.openRemoteAccess();
  if (call.ranges.total === 0) return engine.ready(call.isWrite ? undefined : call.local);
  remoteAccess.add(call, onProgress);
  const { pending } = call;
  if (timeout !== undefined || signal !== undefined) {
    pending.limit(what, options, (error) => {
      if (!remoteAccess.stop(call, error)) pending.rejectExpired(error);
      else call.pending = pending.rejectInFlight(error);
    });
  }
  session.markActive();
  session.tryProgress();
  return pending.promise;
}
