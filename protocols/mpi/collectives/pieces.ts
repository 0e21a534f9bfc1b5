/**
 * The values that collectives move. Small ones travel together, in bundles, along trees. For a
 * large one a bundle has only the type and length, and the body then moves straight into place.
 */
import { bytesOf, checkView, invalidParameter } from '../../../support/arguments.js';
import { violation } from '../errors.js';
import {
  allocate,
  apartFrom,
  bodyOf,
  copy,
  isPossible,
  isTypedArray,
  misfit,
  rangeOf,
  type Type,
  type TypedArray,
  typeOf,
  valueOf,
} from '../values.js';
import type { Loans } from './loans.js';
import { partsOf } from './patterns.js';

export interface Piece {
  readonly type: Type;
  /** In bytes. */
  readonly length: number;
  /** Undefined for a large piece of another rank. */
  readonly body: TypedArray | undefined;
  /** Whether the body may be the caller's memory, which a result must not share. */
  readonly borrowed: boolean;
}

export interface WholePiece extends Piece {
  readonly body: TypedArray;
}

const MAX_SMALL = 4096;
/** A type and a length, of four bytes each. */
const ENTRY = 8;

export const isLarge = ({ length }: Piece): boolean => length > MAX_SMALL;

export function pieceOf(value: unknown, into?: TypedArray): WholePiece {
  const type = typeOf(value);
  const body = bodyOf(type, value);
  const safe = into === undefined ? body : apartFrom(body, into);
  return { type, length: body.byteLength, body: safe, borrowed: safe === value };
}

/** A piece for each rank, from a list of that many values or an array that divides evenly. */
export function piecesOf(
  values: unknown,
  size: number,
  loans: Loans,
  into?: TypedArray,
): WholePiece[] {
  if (isTypedArray(values) && values.length % size === 0) {
    return partsOf(loans.add(checkView('data', values)), size).map((part) => pieceOf(part, into));
  }
  if (Array.isArray(values) && values.length === size) {
    // All are noted first, since a getter in one value may change the list, or another value.
    const list = Array.from({ length: size }, (_, rank): unknown => loans.add(values[rank]));
    return list.map((value) => pieceOf(value, into));
  }
  const rule = `an array with a value for each of ${size} ranks, or a typed array that divides into ${size} equal parts`;
  throw invalidParameter('data', rule, values);
}

export function bundle(pieces: readonly Piece[]): Uint8Array {
  const size = pieces.reduce((sum, piece) => sum + ENTRY + (isLarge(piece) ? 0 : piece.length), 0);
  const bytes = Buffer.alloc(size);
  let at = 0;
  for (const piece of pieces) {
    at = bytes.writeUInt32LE(piece.length, bytes.writeUInt32LE(piece.type, at));
    if (isLarge(piece) || piece.length === 0) continue;
    bytes.set(bytesOf(piece.body as TypedArray), at);
    at += piece.length;
  }
  return bytes;
}

export function unbundle(received: TypedArray, count: number): Piece[] {
  const bytes = Buffer.from(received.buffer, received.byteOffset, received.byteLength);
  const malformed = (): Error =>
    violation('Another rank sent a malformed bundle; do all give the same root?');
  let at = 0;
  const take = (length: number): number => {
    if ((at += length) > bytes.length) throw malformed();
    return at - length;
  };
  const pieces = Array.from({ length: count }, (): Piece => {
    const type = bytes.readUInt32LE(take(4));
    const length = bytes.readUInt32LE(take(4));
    if (!isPossible(type, length)) throw malformed();
    if (length > MAX_SMALL) return { type, length, body: undefined, borrowed: false };
    const body = allocate(type, length);
    bytes.copy(bytesOf(body), 0, take(length), at);
    return { type, length, body, borrowed: false };
  });
  if (at !== bytes.length) throw malformed();
  return pieces;
}

/** The memory of each piece's result, filled if its body is here. `into` takes them end to end. */
export function homesOf(pieces: readonly Piece[], into: TypedArray | undefined): TypedArray[] {
  let end = 0;
  const total = pieces.reduce((sum, { length }) => sum + length, 0);
  return pieces.map(({ type, length, body, borrowed }) => {
    let home;
    if (into === undefined) home = body === undefined || borrowed ? allocate(type, length) : body;
    else {
      const problem = misfit(type, total, into);
      if (problem !== undefined) throw problem;
      const start = end;
      end += length / into.BYTES_PER_ELEMENT;
      home = length === into.byteLength ? into : rangeOf(into, start, end);
    }
    return body === undefined ? home : copy(body, home);
  });
}

export function valuesOf(pieces: readonly Piece[], homes: readonly TypedArray[]): unknown[] {
  return pieces.map(({ type }, index) => valueOf(type, homes[index]));
}
