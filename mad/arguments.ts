/** The targets and options of requests, and the checks on them. */
import { isIP } from 'node:net';
import { Umad } from '../ffi/rdma/umad.js';
import {
  checkChoice,
  checkInteger,
  checkView,
  invalidParameter,
  readOptions,
} from '../support/arguments.js';
import { DatError } from '../support/errors.js';
import { DATA_SIZE, isDirected, isReply, isSubnetClass, MAX_HOPS } from './wire.js';

/** A port that a subnet manager has given a LID. */
export interface LidTarget {
  readonly lid: number;
}

/** A node that is reached by a directed route, which needs no subnet manager. */
export interface PathTarget {
  /** The exit port of each node on the route, starting with this node. `[]` is this node itself. */
  readonly path: readonly number[];
}

/** A port with a global address, as on RoCE. */
export interface GidTarget {
  /** The port's GID, written as an IPv6 or IPv4 address. */
  readonly gid: string;
  /** Which of the local port's GIDs to send from; 0 by default. */
  readonly gidIndex?: number;
  /** On InfiniBand: the port's LID, or its router's. */
  readonly lid?: number;
}

export type MadTarget = LidTarget | PathTarget | GidTarget;

export interface MadWaitOptions {
  /** Milliseconds to wait for the reply to each try; 1000 by default. */
  readonly timeout?: number;
  /** How often to try again, before failing with `DAT_TIMEOUT_EXPIRED`; 3 by default. */
  readonly retries?: number;
  /** Fails the request with `DAT_ABORT`. */
  readonly signal?: AbortSignal;
}

/** @internal */
export const WAIT_OPTIONS = ['timeout', 'retries', 'signal'] as const;
/** @internal */
export const QUERY_OPTIONS = [...WAIT_OPTIONS, 'managementKey'] as const;
/** @internal */
export const MAX_LID = 0xbfff;
/** @internal */
export const MAX_PORT = 254;
/** @internal */
export const MAX_TIMEOUT = 3_600_000;
/** @internal */
export const MAX_RETRIES = 100;

const LAST_CLASS = 0x4f;

function checkKeys(name: string, value: unknown, known: readonly string[]): void {
  if (typeof value !== 'object' || value === null) throw invalidParameter(name, 'an object', value);
  for (const key of Object.keys(value)) checkChoice(`Each key of ${name}`, key, known);
}

/**
 * Like `readOptions`, for an object that is not a call's options.
 * @internal
 */
export function readFields<T extends object>(
  name: string,
  value: T,
  known: readonly (keyof T & string)[],
): T {
  checkKeys(name, value, known);
  return readOptions(name, value, known);
}

/** @internal */
export function checkClass(value: unknown): number {
  if (value === Umad.UMAD_CLASS_SUBN_DIRECTED_ROUTE) return value;
  return checkInteger('managementClass, unless it is 0x81,', value, 1, LAST_CLASS);
}

/** @internal */
export function checkMethod(value: unknown): number {
  const method = checkInteger('A method', value, 1, 0xff);
  if (isReply(method)) throw invalidParameter('A method', 'that of a request', method);
  return method;
}

/**
 * Returns a copy, since the caller may change the original while a request waits.
 * @internal
 */
export function checkData(data: unknown = new Uint8Array(0)): Uint8Array {
  if (ArrayBuffer.isView(data)) checkView('data', data);
  if (!ArrayBuffer.isView(data) || data.byteLength > DATA_SIZE) {
    throw invalidParameter('data', `a typed array of at most ${DATA_SIZE} bytes`, data);
  }
  return new Uint8Array(data.buffer, data.byteOffset, data.byteLength).slice();
}

/** @internal */
export function checkWait({ timeout = 1000, retries = 3, signal }: MadWaitOptions): {
  timeout: number;
  retries: number;
  signal: AbortSignal | undefined;
} {
  if (signal !== undefined && !(signal instanceof AbortSignal)) {
    throw invalidParameter('signal', 'an AbortSignal', signal);
  }
  return {
    timeout: checkInteger('timeout', timeout, 1, MAX_TIMEOUT),
    retries: checkInteger('retries', retries, 0, MAX_RETRIES),
    signal,
  };
}

/** @internal */
export const hasPath = (target: MadTarget): target is PathTarget =>
  (target as Partial<PathTarget> | null)?.path !== undefined;

/**
 * Returns a plain copy, so that every query of one call goes to the same node.
 * @internal
 */
export function readTarget(target: MadTarget): MadTarget {
  return readFields('the target', target as PathTarget & GidTarget, [
    'path',
    'lid',
    'gid',
    'gidIndex',
  ]);
}

/**
 * Checks that a result of `readTarget` is valid for this management class, and returns a copy.
 * @internal
 */
export function checkTarget(target: MadTarget, managementClass: number): MadTarget {
  if (isDirected(managementClass) !== hasPath(target)) {
    const rule = isDirected(managementClass) ? '{ path }' : '{ lid } or { gid }';
    throw new DatError('DAT_INVALID_PARAMETER', `In this class the target must be ${rule}`);
  }
  if (hasPath(target)) {
    checkKeys('the target', target, ['path']);
    const path: unknown = target.path;
    if (!Array.isArray(path) || path.length > MAX_HOPS) {
      throw invalidParameter('path', `an array of at most ${MAX_HOPS} port numbers`, path);
    }
    return {
      path: Array.from(path, (port) => checkInteger('Each port of path', port, 1, MAX_PORT)),
    };
  }
  const keys = isSubnetClass(managementClass) ? ['lid'] : ['lid', 'gid', 'gidIndex'];
  checkKeys('the target', target, keys);
  const { lid, gid, gidIndex = 0 } = target as Partial<GidTarget>;
  if (gid === undefined) return { lid: checkInteger('lid', lid, 1, MAX_LID) };
  if (typeof gid !== 'string' || isIP(gid) === 0)
    throw invalidParameter('gid', 'an IP address', gid);
  return {
    gid,
    gidIndex: checkInteger('gidIndex', gidIndex, 0, 255),
    lid: checkInteger('lid', lid ?? 0, 0, MAX_LID),
  };
}

/** @internal */
export function describeTarget(target: MadTarget): string {
  if (!hasPath(target)) return 'gid' in target ? `GID ${target.gid}` : `LID ${target.lid}`;
  return target.path.length === 0 ? 'this node' : `the node at path ${target.path.join(',')}`;
}
