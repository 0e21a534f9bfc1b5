/** What the codec's tests compare: a round trip through the codec, and one through `node:v8`. */
import { types } from 'node:util';
import { deserialize, serialize } from 'node:v8';
import { decode, encode } from '../../../dist/protocols/common/codec/index.js';

const MARGIN = 5;

/** Decodes from the middle of a view, which is then overwritten. */
export function decodeBytes(bytes, filler = 0xc4) {
  const memory = new Uint8Array(bytes.length + 3 * MARGIN).fill(filler);
  memory.set(bytes, 2 * MARGIN);
  const value = decode(new DataView(memory.buffer, MARGIN), MARGIN, bytes.length);
  memory.fill(0xee);
  return value;
}

export const viaCodec = (value) => decodeBytes(encode(value));
export const viaV8 = (value) => deserialize(serialize(value));

/** Lists all that a program can see of a value: also identity, key order, holes and attributes. */
export function describe(root) {
  const ids = new Map();
  const visit = (value) => {
    if (typeof value !== 'object' || value === null) return value;
    if (!ids.has(value)) ids.set(value, ids.size);
    return { id: ids.get(value) };
  };
  const lines = [visit(root)];
  for (const object of ids.keys()) {
    const keys = ArrayBuffer.isView(object) ? [] : Reflect.ownKeys(object);
    const properties = keys.map((key) => {
      const { writable, enumerable, configurable } = Object.getOwnPropertyDescriptor(object, key);
      return [key, visit(object[key]), writable, enumerable, configurable];
    });
    lines.push([
      Object.getPrototypeOf(object)?.constructor,
      stateOf(object).map(visit),
      properties,
    ]);
  }
  return lines;
}

function stateOf(object) {
  if (types.isMap(object)) return [...object].flat();
  if (types.isSet(object)) return [...object];
  if (types.isDate(object) || types.isBoxedPrimitive(object)) return [object.valueOf()];
  if (types.isRegExp(object)) return [object.source, object.flags];
  if (types.isArrayBuffer(object)) {
    return [object.resizable, object.maxByteLength, Buffer.from(object).toString('hex')];
  }
  if (!ArrayBuffer.isView(object)) return [];
  return [Buffer.from(object.buffer, object.byteOffset, object.byteLength).toString('hex')];
}

/** Makes a value and sends it. Returns what arrived, and what its getters wrote in their log. */
export function outcome(roundTrip, make) {
  const log = [];
  const value = make(log);
  return { result: describe(roundTrip(value)), log };
}
