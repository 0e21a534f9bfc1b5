/**
 * The requests by which a target applies atomics and accumulates for an origin, where the adapter
 * has no atomics. A connection carries one at a time. Numbers are little-endian.
 *
 *     0         4           5       6          7    8       16      20    24
 *     | window  | operator  | area  | fetches  |    |  at   | size  |     | operand ...
 *
 * `at` is a double, and it and `size` count bytes. A compare-and-swap has the value to compare and
 * then the one to swap in, and a no-op has no operand. The reply is the old elements, or one
 * byte if `fetches` is 0.
 */
import { bytesOf } from '../../../support/arguments.js';
import { protocolViolation } from '../errors.js';
import {
  elementSize,
  holdsBigInts,
  type Type,
  type TypedArray,
  typeOf,
  viewOf,
} from '../values.js';
import { Area, WORD_SIZE } from './access.js';
import {
  ACCUMULATE_OPERATORS,
  applyUpdate,
  checkOperator,
  sliceOf,
  type Update,
} from './update.js';

const enum Head {
  window = 0,
  operator = 4,
  area = 5,
  fetches = 6,
  at = 8,
  size = 16,
  length = 24,
}

const AREAS = [Area.data, Area.control];
const OPERATORS = ['compare-swap', 'no-op', ...ACCUMULATE_OPERATORS] as const;

/** The most bytes of elements in one request, and so the longest reply. */
export const MAX_ELEMENTS_SIZE = 16384;
export const MAX_REQUEST_SIZE = Head.length + MAX_ELEMENTS_SIZE;

export interface ServiceRequest extends Pick<Update, 'at' | 'size' | 'operand' | 'old'> {
  /** The target's id for the window. */
  readonly window: number;
  readonly area: Area;
  readonly operator: (typeof OPERATORS)[number];
}

const viewOfBytes = ({ buffer, byteOffset, byteLength }: Uint8Array): DataView =>
  new DataView(buffer, byteOffset, byteLength);

export const replySize = ({ size, old }: ServiceRequest): number => (old === undefined ? 1 : size);

/** Writes a request, and returns its length. */
export function encodeRequest(request: ServiceRequest, bytes: Uint8Array): number {
  const { operand } = request;
  const view = viewOfBytes(bytes);
  view.setUint32(Head.window, request.window, true);
  view.setUint8(Head.operator, OPERATORS.indexOf(request.operator));
  view.setUint8(Head.area, request.area);
  view.setUint8(Head.fetches, request.old === undefined ? 0 : 1);
  view.setFloat64(Head.at, request.at, true);
  view.setUint32(Head.size, request.size, true);
  if (operand !== undefined) bytes.set(bytesOf(operand), Head.length);
  return Head.length + (operand?.byteLength ?? 0);
}

/** Returns an area of one of this rank's windows, or `undefined` if there is no such window. */
export type AreaFinder = (window: number, area: Area) => TypedArray | undefined;

/**
 * Validates a request and applies it. It writes the reply, and returns its length. Both buffers
 * must be aligned to 8 bytes.
 */
export function serveRequest(bytes: Uint8Array, reply: Uint8Array, find: AreaFinder): number {
  if (bytes.length < Head.length) throw badRequest('is too short');
  const view = viewOfBytes(bytes);
  const window = view.getUint32(Head.window, true);
  const operator = OPERATORS.at(view.getUint8(Head.operator));
  const area = AREAS.at(view.getUint8(Head.area));
  const at = view.getFloat64(Head.at, true);
  const size = view.getUint32(Head.size, true);
  const memory = area === undefined ? undefined : find(window, area);
  if (area === undefined || memory === undefined) throw badRequest('names no open window');
  const type = typeOf(memory);
  const unit = elementSize(type);
  const isAligned = at % unit === 0 && size % unit === 0;
  if (!isAligned || at < 0 || size < 1 || size > MAX_ELEMENTS_SIZE || at + size > memory.byteLength)
    throw badRequest('is outside its window');
  if (operator === undefined || !suits(operator, type, size))
    throw badRequest('has an operator that does not suit its window');
  const operandSize = operator === 'no-op' ? 0 : operator === 'compare-swap' ? 2 * size : size;
  if (bytes.length !== Head.length + operandSize) throw badRequest('has the wrong length');
  const operand = viewOf(type, bytes.buffer, bytes.byteOffset + Head.length, operandSize);
  const old = view.getUint8(Head.fetches) === 0 ? undefined : sliceOf(type, reply, 0, size);
  const request = { window, area, operator, at, size, operand, old };
  applyRequest(request, memory);
  return replySize(request);
}

/** The caller guarantees that the request is valid for `memory`, which is its area. */
export function applyRequest(request: ServiceRequest, memory: TypedArray): void {
  const { operator, at, size, operand, old } = request;
  const type = typeOf(memory);
  const elements = sliceOf(type, memory, at, size);
  const update = { type, at, size, operand, old };
  if (operator !== 'compare-swap') applyUpdate({ ...update, operator }, elements);
  else {
    const [compare, swap] = sliceOf(type, operand as TypedArray, 0, 2 * WORD_SIZE);
    applyUpdate({ ...update, operator: 'no-op' }, elements);
    if (elements[0] === compare) elements[0] = swap;
  }
}

function suits(operator: ServiceRequest['operator'], type: Type, size: number): boolean {
  if (operator === 'compare-swap') return holdsBigInts(type) && size === WORD_SIZE;
  try {
    if (operator !== 'no-op') checkOperator(operator, type);
    return true;
  } catch {
    return false;
  }
}

const badRequest = (problem: string): Error =>
  protocolViolation(`it sent a request for a window that ${problem}`);
