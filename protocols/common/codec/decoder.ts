/**
 * Builds a value from bytes that nobody vouches for. Each step consumes a byte, and allocates in
 * proportion to what it consumes. Nesting too deep for the stack throws, as it does in `node:v8`.
 */
import { Buffer } from 'node:buffer';
import { MIN_REGISTERED, recordOwnBuffer } from '../own-buffers.js';
import { makeDate } from './dates.js';
import { DEFAULT_LIMITS, type Unpacker, type ValueLimits } from './extension.js';
import { ERRORS, Limit, Tag, VERSION, VIEWS } from './format.js';
import { malformed, Reader } from './reader.js';

type ViewType = new (buffer: ArrayBuffer) => ArrayBufferView;
type ResizableType = new (length: number, options: { maxByteLength: number }) => ArrayBuffer;

const MAX_INDEX = Limit.count - 1;
/** An index is sparse if it exceeds four times the number of properties by more than this. */
const MAX_INDEX_GAP = 16;
/** It has only the indexes that every array inherits. */
const NO_ELEMENTS: unknown[] = [];
const VIEW_TYPES = VIEWS.map((name) => Reflect.get(globalThis, name) as ViewType | undefined);

export class Decoder extends Reader {
  /** By id. Most values have few objects, which then need no second allocation. */
  private readonly objects: (object | undefined)[];
  private objectCount: number;
  /** How many more elements may be allocated before they are read. Each takes at least a byte. */
  private elementBudget: number;
  private resizableBuffers: number;
  /** How many more levels of nesting are allowed. */
  private depthLeft: number;
  private readonly limits: ValueLimits;
  private readonly unpacker: Unpacker | undefined;

  constructor(view: DataView, at: number, length: number, unpacker?: Unpacker) {
    super(view, at, length);
    this.unpacker = unpacker;
    this.limits = unpacker === undefined ? DEFAULT_LIMITS : unpacker.limits;
    this.depthLeft = this.limits.depth;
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
      case Tag.bigIntWords:
      case Tag.bigIntHex:
        return this.readBigInt(tag);
      case Tag.reference:
        return this.readReference();
    }
    if (--this.depthLeft < 0) throw malformed('too many levels of nesting');
    let object;
    if (tag === Tag.object) object = this.readObject();
    else if (tag === Tag.array) object = this.readArray();
    else if (tag === Tag.map) object = this.readMap();
    else if (tag === Tag.set) object = this.readSet();
    else object = tag === Tag.error ? this.readError() : this.readSpecial(tag);
    this.depthLeft++;
    return object;
  }

  private readReference(): unknown {
    const id = this.readCount(this.readByte());
    if (id >= this.objectCount) throw malformed('a reference to no object');
    return this.objects[id];
  }

  private readObject(): object {
    const object = this.remember<Record<string, unknown>>({});
    for (let tag = this.readByte(); tag !== Tag.end; tag = this.readByte()) {
      if (isCount(tag)) return this.readProperties(object, tag);
      const key = this.readName(tag);
      const value = this.readValue(this.readByte());
      // An assignment would run an inherited setter, such as that of `__proto__`.
      if (key in Object.prototype) define(object, key, value, true);
      else object[key] = value;
    }
    return object;
  }

  /** The general form, for arrays and for objects with indexes. It starts from the tag `first`. */
  private readProperties(object: object, first: number): object {
    let mayAllocate = !Array.isArray(object);
    for (let count = 0, tag = first; tag !== Tag.end; count++, tag = this.readByte()) {
      const key = isCount(tag) ? this.readCount(tag) : this.readName(tag);
      if (typeof key === 'number') {
        if (key >= (Array.isArray(object) ? object.length : Limit.count)) {
          throw malformed('an index out of range');
        }
        if (mayAllocate && key > 4 * count + MAX_INDEX_GAP) {
          mayAllocate = false;
          makeSparse(object);
        }
      }
      const value = this.readValue(this.readByte());
      if (key in object) define(object, key, value, true);
      else (object as Record<string, unknown>)[key] = value;
    }
    return object;
  }

  private readArray(): object {
    const length = this.readCount(this.readByte());
    const array = this.remember(this.makeArray(length));
    // V8 then makes every array ready for any value, and need not convert them as they fill.
    if (length > 0) setElement(array, 0, undefined);
    let i = 0;
    while (i < length) {
      const tag = this.readByte();
      if (tag < Tag.shortString) setElement(array, i++, tag);
      else if (tag === Tag.int32) setElement(array, i++, this.readInt32());
      else if (tag === Tag.stringRun) i = this.readStringRun(array, i);
      else if (tag !== Tag.end) setElement(array, i++, this.readValue(tag));
      else break;
    }
    if (i === 0 && length > 0) Reflect.deleteProperty(array, 0);
    const tag = this.readByte();
    return tag === Tag.end ? array : this.readProperties(array, tag);
  }

  /** Returns the index after the run. */
  private readStringRun(array: unknown[], start: number): number {
    const end = start + this.readCount(this.readByte());
    if (end > array.length) throw malformed('too many elements');
    const text = this.readString(this.readByte());
    let at = 0;
    for (let i = start; i < end; i++) {
      const next = at + this.readCount(this.readByte());
      setElement(array, i, text.slice(at, next));
      at = next;
    }
    if (at !== text.length) throw malformed('strings of the wrong lengths');
    return end;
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
      case Tag.sparseArray: {
        const array = this.remember(this.makeArray(this.readCount(this.readByte())));
        return this.readProperties(array, this.readByte());
      }
      case Tag.date:
        return this.remember(makeDate(this.readFloat64()));
      case Tag.regExp: {
        const source = this.readString(this.readByte());
        return this.remember(new RegExp(source, this.readString(this.readByte())));
      }
      case Tag.boxed:
        return this.remember(this.readBoxed());
      case Tag.arrayBuffer:
        return this.remember(this.readBuffer());
      case Tag.resizableBuffer:
        return this.remember(this.readResizableBuffer());
      case Tag.view:
      case Tag.externalView:
        return this.remember(this.readView(tag));
      case Tag.externalBuffer:
        return this.remember(this.readExternal(tag));
      case Tag.handle:
        return this.remember(this.unpackerFor(tag).handleAt(this.readCount(this.readByte())));
      default:
        throw malformed(`tag ${tag} in place of a value`);
    }
  }

  private unpackerFor(tag: number): Unpacker {
    if (this.unpacker === undefined) throw malformed(`tag ${tag} in place of a value`);
    return this.unpacker;
  }

  private readExternal(tag: number): ArrayBuffer {
    return this.unpackerFor(tag).bufferFor(this.readCount(this.readByte()));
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
    if (typeof value === 'object' || value === undefined)
      throw malformed('a box with no primitive');
    return Object(value) as object;
  }

  private readError(): Error {
    const type = ERRORS.at(this.readByte());
    if (!type) throw malformed('an unknown kind of error');
    const error = this.remember(makeError(type, this.readOptionalString()));
    error.stack = this.readOptionalString();
    for (let tag = this.readByte(); tag !== Tag.end; tag = this.readByte()) {
      define(error, 'cause', this.readValue(tag), false);
    }
    return error;
  }

  private readOptionalString(): string | undefined {
    const tag = this.readByte();
    return tag === Tag.undefined ? undefined : this.readString(tag);
  }

  private readBuffer(): ArrayBuffer {
    const bytes = this.readBytes();
    const { buffer } = bytes.slice();
    if (bytes.length >= MIN_REGISTERED) recordOwnBuffer(buffer);
    return buffer;
  }

  private readResizableBuffer(): ArrayBuffer {
    if (++this.resizableBuffers > this.limits.resizableBuffers) throw malformed('too many buffers');
    const maxByteLength = this.readCount(this.readByte());
    const bytes = this.readBytes();
    const buffer = new (ArrayBuffer as ResizableType)(bytes.length, { maxByteLength });
    new Uint8Array(buffer).set(bytes);
    return buffer;
  }

  /** Each view has a buffer of its own, so that detaching one does not empty the others. */
  private readView(tag: number): ArrayBufferView {
    const code = this.readByte();
    const type = VIEW_TYPES.at(code);
    if (!type) throw malformed('an unknown kind of array');
    const buffer = tag === Tag.view ? this.readBuffer() : this.readExternal(tag);
    return VIEWS[code] === 'Buffer' ? Buffer.from(buffer) : new type(buffer);
  }

  private remember<T extends object>(object: T): T {
    const id = this.objectCount++;
    if (id >= this.limits.objects) throw malformed('too many objects');
    if (id < 4 || !(id in NO_ELEMENTS)) this.objects[id] = object;
    else define(this.objects, id, object, true);
    return object;
  }
}

const isCount = (tag: number): boolean => tag < Tag.shortString || tag === Tag.uint32;

function setElement(array: unknown[], index: number, value: unknown): void {
  if (index in NO_ELEMENTS) define(array, index, value, true);
  else array[index] = value;
}

function define(object: object, key: PropertyKey, value: unknown, enumerable: boolean): void {
  const descriptor = { __proto__: null, value, enumerable, writable: true, configurable: true };
  Object.defineProperty(object, key, descriptor);
}

/**
 * Makes V8 keep an object's elements in a dictionary. Otherwise an index of 1,000, which takes a
 * few bytes to send, would allocate 12 KiB.
 */
function makeSparse(object: object): void {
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
