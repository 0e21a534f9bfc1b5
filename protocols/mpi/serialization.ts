/** Values other than arrays and numbers travel in the format of `node:v8`. */
import { Buffer } from 'node:buffer';
import { DefaultDeserializer, DefaultSerializer } from 'node:v8';
import { DatError } from '../../dat/index.js';
import { checkView } from '../../support/arguments.js';
import { describe } from './errors.js';

/**
 * Node documents these hooks, which it calls for each view in a value, but does not declare them.
 */
interface HostObjectWriter extends DefaultSerializer {
  _writeHostObject(view: ArrayBufferView): void;
}
interface HostObjectReader extends DefaultDeserializer {
  _readHostObject(): ArrayBufferView;
}
const BaseWriter = DefaultSerializer as new () => HostObjectWriter;
const BaseReader = DefaultDeserializer as new (bytes: ArrayBufferView) => HostObjectReader;

class Writer extends BaseWriter {
  /** Throws for a view whose buffer has shrunk, which Node would silently write as empty. */
  override _writeHostObject(view: ArrayBufferView): void {
    super._writeHostObject(checkView('An array in it', view));
  }
}

class Reader extends BaseReader {
  /**
   * Copies each view to a buffer of its own. Node returns views of the message or of the Buffer
   * pool, so detaching one would empty the others.
   */
  override _readHostObject(): ArrayBufferView {
    const view = super._readHostObject();
    const own = view.buffer.slice(view.byteOffset, view.byteOffset + view.byteLength);
    if (view instanceof Buffer) return Buffer.from(own);
    return new (view.constructor as new (buffer: ArrayBufferLike) => ArrayBufferView)(own);
  }
}

/** Serialises a value. This runs its getters, which may call the library or detach any array. */
export function serialize(value: unknown): Uint8Array {
  try {
    const writer = new Writer();
    writer.writeHeader();
    writer.writeValue(value);
    return writer.releaseBuffer();
  } catch (cause) {
    const detail = cause instanceof Error ? cause.message : describe(cause);
    throw new DatError('DAT_INVALID_PARAMETER', `The value cannot be sent: ${detail}`, { cause });
  }
}

export function deserialize(body: ArrayBufferView): unknown {
  try {
    const reader = new Reader(body);
    reader.readHeader();
    return reader.readValue();
  } catch (cause) {
    const message = 'A value from another rank cannot be read; do all ranks run the same Node?';
    throw new DatError('DAT_DTO_ERR_BAD_RESPONSE', message, { cause });
  }
}
