/**
 * `node:v8` judges the values that the codec does not recognise. It does so at the sender, and
 * never reads a peer's bytes: 13 of those can make it allocate over 200 MiB for an empty array.
 */
import { DefaultSerializer, deserialize } from 'node:v8';
import { checkView } from '../../../support/arguments.js';
import { isBun } from '../../../support/js-runtime.js';

/** Node documents this hook, which it calls for each view in a value, but does not declare it. */
interface HostObjectWriter extends DefaultSerializer {
  _writeHostObject(view: ArrayBufferView): void;
}

class Serializer extends (DefaultSerializer as new () => HostObjectWriter) {
  /** Throws for a view whose buffer has shrunk, which Node would silently write as empty. */
  override _writeHostObject(view: ArrayBufferView): void {
    super._writeHostObject(checkView('An array in it', view));
  }
}

/** Returns the copy that `node:v8` makes of a value, or throws its error. This runs getters. */
export function cloneWithV8(value: unknown): unknown {
  // Bun has no `Serializer`.
  if (isBun) return structuredClone(value);
  const serializer = new Serializer();
  serializer.writeHeader();
  serializer.writeValue(value);
  return deserialize(serializer.releaseBuffer());
}

/** Throws for a value that cannot be sent, in the words of `node:v8` if it refuses it too. */
export function refuse(value: unknown): never {
  // `node:v8` would quote the function's source.
  if (typeof value === 'function')
    throw new TypeError('it has a function, or a stream that has one');
  cloneWithV8(value);
  throw new TypeError(`${Object.prototype.toString.call(value)} could not be cloned.`);
}
