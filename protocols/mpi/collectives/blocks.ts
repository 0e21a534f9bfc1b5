/**
 * A block is one rank's value in a collective. Small blocks are packed together and sent along
 * trees. For a large block only the type and length are packed, and the body then moves straight
 * into place.
 *
 *     | type (4) | length (4) | body, if length <= MAX_SMALL | type (4) | length (4) | ...
 *
 * The numbers are little-endian, and there is no padding.
 */
import { DatError } from '../../../dat/index.js';
import { bytesOf } from '../../../support/arguments.js';
import { protocolViolation, withContext } from '../errors.js';
import {
  allocate,
  copyIfOverlapping,
  bodyOf,
  copy,
  isValidLength,
  elementSize,
  isCompatible,
  nameOf,
  fitError,
  rangeOf,
  type Type,
  type TypedArray,
  typeOf,
  valueOf,
} from '../values.js';
import type { Group } from './group.js';

export interface Block {
  readonly type: Type;
  /** In bytes. */
  readonly length: number;
  /** `undefined` for a large block from another rank. */
  readonly body: TypedArray | undefined;
  /** Whether the body may be the caller's memory, which a result must not share. */
  readonly isUserBuffer: boolean;
}

/** A block whose body is on this rank. */
export interface LocalBlock extends Block {
  readonly body: TypedArray;
}

/** Where blocks go: to new arrays, end to end in one array, or each to an array that it fills. */
export type Targets = TypedArray | readonly TypedArray[] | undefined;

export const isList = <T>(
  targets: TypedArray | readonly T[] | undefined,
): targets is readonly T[] => Array.isArray(targets);

const MAX_SMALL = 4096;
/** A type and a length, of four bytes each. */
const ENTRY = 8;

export const isLarge = ({ length }: Block): boolean => length > MAX_SMALL;

/**
 * Returns a value's block. Its body is copied if writing the result to `into` would overwrite it.
 */
export function blockOf(
  value: unknown,
  into?: TypedArray | readonly (TypedArray | undefined)[],
): LocalBlock {
  const type = typeOf(value);
  const body = bodyOf(type, value);
  const safe = isList(into)
    ? into.reduce<TypedArray>((kept, each) => copyIfOverlapping(kept, each), body)
    : copyIfOverlapping(body, into);
  return { type, length: body.byteLength, body: safe, isUserBuffer: safe === value };
}

/** Returns the error if a block from the rank `from` does not exactly fill its array. */
export function fillError(
  from: number,
  { type, length }: Pick<Block, 'type' | 'length'>,
  into: TypedArray,
): DatError | undefined {
  const isSameType = isCompatible(type, into);
  if (isSameType && length === into.byteLength) return undefined;
  const given = isSameType ? `${length / elementSize(type)} elements` : `a ${nameOf(type)}`;
  const place = isSameType ? `has ${into.length}` : `is a ${nameOf(typeOf(into))}`;
  return new DatError(
    isSameType ? 'DAT_LENGTH_ERROR' : 'DAT_INVALID_PARAMETER',
    `Rank ${from} gave ${given}, but its place in into ${place}`,
  );
}

export function pack(blocks: readonly Block[]): Uint8Array {
  const size = blocks.reduce((sum, block) => sum + ENTRY + (isLarge(block) ? 0 : block.length), 0);
  const bytes = Buffer.alloc(size);
  let at = 0;
  for (const block of blocks) {
    at = bytes.writeUInt32LE(block.length, bytes.writeUInt32LE(block.type, at));
    if (isLarge(block) || block.length === 0) continue;
    bytes.set(bytesOf(block.body as TypedArray), at);
    at += block.length;
  }
  return bytes;
}

export function unpack(received: TypedArray, count: number): Block[] {
  const bytes = Buffer.from(received.buffer, received.byteOffset, received.byteLength);
  const malformed = (): Error =>
    protocolViolation('Another rank sent a malformed bundle; do all give the same root?');
  let at = 0;
  const take = (length: number): number => {
    if ((at += length) > bytes.length) throw malformed();
    return at - length;
  };
  const blocks = Array.from({ length: count }, (): Block => {
    const type = bytes.readUInt32LE(take(4));
    const length = bytes.readUInt32LE(take(4));
    if (!isValidLength(type, length)) throw malformed();
    if (length > MAX_SMALL) return { type, length, body: undefined, isUserBuffer: false };
    const body = allocate(type, length);
    bytes.copy(bytesOf(body), 0, take(length), at);
    return { type, length, body, isUserBuffer: false };
  });
  if (at !== bytes.length) throw malformed();
  return blocks;
}

/**
 * Returns the array for each block's result, already filled if the body is on this rank. If
 * `into` is one array, they are consecutive views of it.
 */
export function resultBuffersOf(
  group: Group,
  blocks: readonly Block[],
  into: Targets,
): TypedArray[] {
  let end = 0;
  const total = blocks.reduce((sum, { length }) => sum + length, 0);
  return blocks.map(({ type, length, body, isUserBuffer }, rank) => {
    let result;
    if (into === undefined)
      result = body === undefined || isUserBuffer ? allocate(type, length) : body;
    else if (isList(into)) {
      result = into[rank];
      const problem = fillError(rank, { type, length }, result);
      if (problem !== undefined) throw withContext(group.call, problem);
    } else {
      const problem = fitError(type, total, into);
      if (problem !== undefined) throw withContext(group.call, problem);
      const start = end;
      end += length / into.BYTES_PER_ELEMENT;
      result = length === into.byteLength ? into : rangeOf(into, start, end);
    }
    return body === undefined ? result : copy(body, result);
  });
}

export function valuesOf(blocks: readonly Block[], results: readonly TypedArray[]): unknown[] {
  return blocks.map(({ type }, index) => valueOf(type, results[index]));
}
