/**
 * Builds a value from bytes that nobody vouches for. Each step consumes a byte, and allocates in
 * proportion to what it consumes. Nesting too deep for the stack throws, as it does in `node:v8`.
 */
import { Buffer } from 'node:buffer';
import { ERRORS, Limit, Tag, VERSION, VIEWS } from './format.js';
import { malformed, Reader } from './reader.js';

type ViewType = new (buffer: ArrayBuffer) => ArrayBufferView;
type ResizableType = new (length: number, options: { maxByteLength: number }) => ArrayBuffer;

const MAX_INDEX = Limit.count - 1;
/** How far an index may run ahead of twice the number of properties before it counts as sparse. */
const MAX_INDEX_GAP = 16;
const VIEW_TYPES = VIEWS.map((name) => Reflect.get(globalThis, name) as ViewType | undefined);

export class Decoder extends Reader {
  /** By id. Most values have few objects, which then need no second allocation. */
  private readonly objects: (object | undefined)[];
  private objectCount: number;
  /** How many more elements may be allocated before they are read. Each takes at least a byte. */
  private elementBudget: number;
  private resizableBuffers: number;

  constructor(view: DataView, at: number, length: number) {
    super(view, at, length);
    this.objects = [undefined, undefined, undefined, undefined];
    this.objectCount = 0;
    this.elementBudget = length;
    this.resizableBuffers = 0;
  }

  readMessage(): unknown {
    const version = this.readByte();
    if (version !== VERSION) throw malformed(`format ${version}, not ${VERSION}`);
    const value = this.readValue(this.readByte());
    if (!this.isAtEnd) throw malformed('bytes after its end');
    return value;
  }

  private readValue(tag: number): unknown {
    if (tag < Tag.shortString) return tag;
    if (tag < Tag.undefined) return this.readString(tag);
    switch (tag) {
      case Tag.undefined:
        return undefined;
      case Tag.null:
        return null;
      case Tag.false:
        return false;
      case Tag.true:
        return true;
      case Tag.int32:
        return this.readInt32();
      case Tag.float64:
        return this.readFloat64();
      case Tag.latin1:
      case Tag.utf16:
        return this.readString(tag);
      case Tag.object:
        return this.readProperties(this.remember({}));
      case Tag.array:
        return this.readArray();
      default:
        return this.readSpecial(tag);
    }
  }

  private readProperties(object: object): object {
    let isSparse = false;
    for (let count = 0, tag = this.readByte(); tag !== Tag.end; count++, tag = this.readByte()) {
      const key = this.readKey(tag);
      if (!isSparse && key.charCodeAt(0) <= 0x39 && +key > 2 * count + MAX_INDEX_GAP) {
        isSparse = true;
        makeSparse(object);
      }
      const value = this.readValue(this.readByte());
      // An assignment would run an inherited setter, such as that of `__proto__`.
      if (key in object) define(object, key, value, true);
      else (object as Record<string, unknown>)[key] = value;
    }
    return object;
  }

  private readArray(): object {
    const length = this.readCount(this.readByte());
    const array = this.remember(this.makeArray(length));
    for (let i = 0; i < length; i++) {
      const tag = this.readByte();
      if (tag === Tag.end) break;
      const value = this.readValue(tag);
      if (i in array) define(array, i, value, true);
      else array[i] = value;
    }
    return this.readProperties(array);
  }

  private makeArray(length: number): unknown[] {
    if (length <= this.elementBudget) {
      this.elementBudget -= length;
      return new Array<unknown>(length);
    }
    // V8 keeps an array of the greatest length as a dictionary, also once it has been shortened.
    const array = new Array<unknown>(Limit.count);
    array.length = length;
    return array;
  }

  private readSpecial(tag: number): unknown {
    switch (tag) {
      case Tag.bigInt64:
      case Tag.bigInt:
        return this.readBigInt(tag);
      case Tag.reference: {
        const id = this.readCount(this.readByte());
        if (id >= this.objectCount) throw malformed('a reference to no object');
        return this.objects[id];
      }
      case Tag.sparseArray:
        return this.readProperties(this.remember(this.makeArray(this.readCount(this.readByte()))));
      case Tag.map:
        return this.readMap();
      case Tag.set:
        return this.readSet();
      case Tag.date:
        return this.remember(new NativeDate(this.readFloat64()));
      case Tag.regExp: {
        const source = this.readString(this.readByte());
        return this.remember(new RegExp(source, this.readString(this.readByte())));
      }
      case Tag.boxed:
        return this.remember(this.readBoxed());
      case Tag.error:
        return this.readError();
      case Tag.arrayBuffer:
        return this.remember(this.readBytes().slice().buffer);
      case Tag.resizableBuffer:
        return this.remember(this.readResizableBuffer());
      case Tag.view:
        return this.remember(this.readView());
      default:
        throw malformed(`tag ${tag} in place of a value`);
    }
  }

  private readBigInt(tag: number): bigint {
    if (tag === Tag.bigInt64) return this.readBigInt64();
    const digits = this.readString(this.readByte());
    return digits.startsWith('-') ? -BigInt(`0x${digits.slice(1)}`) : BigInt(`0x${digits}`);
  }

  private readMap(): object {
    const map = this.remember(new Map());
    for (let tag = this.readByte(); tag !== Tag.end; tag = this.readByte()) {
      map.set(this.readValue(tag), this.readValue(this.readByte()));
    }
    return map;
  }

  private readSet(): object {
    const set = this.remember(new Set());
    for (let tag = this.readByte(); tag !== Tag.end; tag = this.readByte()) {
      set.add(this.readValue(tag));
    }
    return set;
  }

  private readBoxed(): object {
    const value = this.readValue(this.readByte());
    if (typeof value === 'object' || value === undefined) throw malformed('a box with no primitive');
    return Object(value) as object;
  }

  private readError(): Error {
    const type = ERRORS.at(this.readByte());
    if (!type) throw malformed('an unknown kind of error');
    const error = this.remember(makeError(type, this.readOptionalString()));
    error.stack = this.readOptionalString();
    const tag = this.readByte();
    if (tag !== Tag.end) define(error, 'cause', this.readValue(tag), false);
    return error;
  }

  private readOptionalString(): string | undefined {
    const tag = this.readByte();
    return tag === Tag.undefined ? undefined : this.readString(tag);
  }

  private readResizableBuffer(): ArrayBuffer {
    if (++this.resizableBuffers > Limit.resizableBuffers) throw malformed('too many buffers');
    const maxByteLength = this.readCount(this.readByte());
    const bytes = this.readBytes();
    const buffer = new (ArrayBuffer as ResizableType)(bytes.length, { maxByteLength });
    new Uint8Array(buffer).set(bytes);
    return buffer;
  }

  /** Each view has a buffer of its own, so that detaching one does not empty the others. */
  private readView(): ArrayBufferView {
    const code = this.readByte();
    const type = VIEW_TYPES.at(code);
    if (!type) throw malformed('an unknown kind of array');
    const { buffer } = this.readBytes().slice();
    return VIEWS[code] === 'Buffer' ? Buffer.from(buffer) : new type(buffer);
  }

  private remember<T extends object>(object: T): T {
    const id = this.objectCount++;
    if (id < this.objects.length || !(id in this.objects)) this.objects[id] = object;
    else define(this.objects, id, object, true);
    return object;
  }
}

/** The real class, which fake timers replace, perhaps before this module loads. */
// eslint-disable-next-line no-restricted-globals
const NativeDate = new Date(0).constructor as DateConstructor;

function define(object: object, key: PropertyKey, value: unknown, enumerable: boolean): void {
  const descriptor = { __proto__: null, value, enumerable, writable: true, configurable: true };
  Object.defineProperty(object, key, descriptor);
}

/**
 * Makes V8 keep an object's elements in a dictionary. Otherwise an index of 1,000, which takes a few
 * bytes to send, would allocate 12 KiB. An array that is long enough has been allocated already.
 */
function makeSparse(object: object): void {
  if (Array.isArray(object)) return;
  if (Object.hasOwn(object, MAX_INDEX)) return;
  define(object, MAX_INDEX, undefined, true);
  Reflect.deleteProperty(object, MAX_INDEX);
}

/** Makes an error without capturing our own stack, which is slow. */
function makeError(type: ErrorConstructor, message: string | undefined): Error {
  const limit = Error.stackTraceLimit;
  Reflect.set(Error, 'stackTraceLimit', 0);
  try {
    return new type(message);
  } finally {
    Reflect.set(Error, 'stackTraceLimit', limit);
  }
}
