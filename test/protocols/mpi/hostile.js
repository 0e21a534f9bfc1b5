/** Arrays that lose their memory, and options that run code. */
import { DatError } from 'udapl';

/** In elements of eight bytes: eager, a rendezvous that is copied, and one that is registered. */
export const LENGTHS = { short: 4, long: 4000, huge: 400_000 };

/** No element is zero, and no two arrays of different seeds have one in common. */
export function fill(array, seed) {
  for (let i = 0; i < array.length; i++) array[i] = seed * 1e6 + i + 1;
  return array;
}

export const numbers = (length, seed = 0) => fill(new Float64Array(length), seed);

export const isIntact = (data, length, seed = 0) =>
  data.length === length && data.every((value, i) => value === seed * 1e6 + i + 1);

/** A registered buffer refuses, or on Node 20 is copied instead. Returns whether it is gone. */
export function detach({ buffer }) {
  try {
    structuredClone(buffer, { transfer: [buffer] });
  } catch {
    // It is untransferable.
  }
  return buffer.byteLength === 0;
}

export const resizable = (length) => new ArrayBuffer(8 * length, { maxByteLength: 16 * length });

function halve({ buffer }) {
  buffer.resize((buffer.byteLength >> 4) << 3);
  return true;
}

/** By name, how to make an array and how to take its memory away. */
export const LOSSES = {
  detached: { make: (length) => new Float64Array(length), lose: detach },
  'out of bounds': {
    make: (length) => new Float64Array(resizable(length), 0, length),
    lose: halve,
  },
  shortened: { make: (length) => new Float64Array(resizable(length)), lose: halve },
};

/** An array that has lost all its memory already. */
export function gone(name, length = 4) {
  const array = LOSSES[name].make(length);
  LOSSES[name].lose(array);
  return array;
}

/** A copy of `object` in which reading `name` calls `action` first. */
export function withGetter(object, name, action) {
  const get = () => {
    action();
    return object[name];
  };
  return Object.defineProperty({ ...object }, name, { get, enumerable: true });
}

/** 'ok', the code of a `DatError`, or any other error itself. */
export const outcomeOf = (promise) =>
  promise.then(
    () => 'ok',
    (error) => (error instanceof DatError ? error.code : error),
  );

export const outcomesOf = (...promises) => Promise.all(promises.map(outcomeOf));
