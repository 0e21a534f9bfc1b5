/**
 * Walks a value as V8's ValueSerializer does: depth first, listing an object's keys before it reads
 * any of them, and skipping those that a getter has since deleted. Nothing is read twice.
 */
import { Buffer } from 'node:buffer';
import { types } from 'node:util';
import { bytesOf, checkView } from '../../../support/arguments.js';
import { hasHiddenState, hasOnlyElements, looksOrdinary, toOrdinary } from './classify.js';
import { timeOf } from './dates.js';
import { DEFAULT_LIMITS, type Packer } from './extension.js';
import { cloneWithV8, refuse } from './fallback.js';
import { ERRORS, isIndex, Tag, VERSION, VIEWS } from './format.js';
import { ObjectIds } from './object-ids.js';
import { Writer } from './writer.js';

type Properties = Record<string, unknown>;

/** Up to this length, `Object.keys` is quicker than `hasOnlyElements`. */
const MAX_LISTED_ARRAY = 64;
/** The strings of an array this long are sent in runs, which share one native copy at each end. */
const MIN_ARRAY_WITH_RUNS = 8;
/** In characters. A decoded string is a slice of its run's text, and keeps that alive. */
const MAX_RUN = 2048;
const NO_KEYS: readonly string[] = [];
const ERROR_NAMES = ERRORS.map(({ name }) => name);
const VIEW_CODES = new Map(VIEWS.map((name, code) => [`[object ${name}]`, code]));
const { isProxy } = types;

export class Encoder extends Writer {
  readonly #ids = new ObjectIds();
  #resizableBuffers = 0;
  #depth = 0;
  #limits = DEFAULT_LIMITS;
  #packer: Packer | undefined = undefined;

  /** Writes a whole message from the start of the buffer, and keeps no reference to the value. */
  writeMessage(value: unknown, packer: Packer | undefined): void {
    this.length = packer === undefined ? 0 : packer.headroom;
    this.#limits = packer === undefined ? DEFAULT_LIMITS : packer.limits;
    this.#packer = packer;
    this.#resizableBuffers = this.#depth = 0;
    this.writeByte(VERSION);
    try {
      this.#writeValue(value);
    } finally {
      this.#ids.clear();
      this.#packer = undefined;
    }
  }

  /** A level of nesting takes this frame and one more, so that values may be as deep as in V8. */
  #writeValue(value: unknown): void {
    if (typeof value !== 'object' || value === null) {
      this.#writePrimitive(value);
    } else if (!this.#writeReference(value)) {
      if (isProxy(value)) refuse(value);
      if (++this.#depth > this.#limits.depth || this.#ids.count > this.#limits.objects) {
        throw this.#overLimit();
      }
      if (Array.isArray(value)) this.#writeArray(value);
      else if (!looksOrdinary(value) || !this.#writeOrdinary(value)) {
        this.#writeItems(this.#writeSpecial(value));
      }
      this.#depth--;
    }
  }

  #overLimit(): RangeError {
    const { depth, objects } = this.#limits;
    const excess = this.#depth > depth ? `${depth} levels of nesting` : `${objects} objects`;
    return new RangeError(`It has more than ${excess}`);
  }

  #writePrimitive(value: unknown): void {
    if (typeof value === 'number') this.writeNumber(value);
    else if (typeof value === 'string') this.writeString(value);
    else if (typeof value === 'boolean') this.writeByte(value ? Tag.true : Tag.false);
    else if (value === null) this.writeByte(Tag.null);
    else if (value === undefined) this.writeByte(Tag.undefined);
    else if (typeof value === 'bigint') this.writeBigInt(value);
    else refuse(value);
  }

  /** Returns false, and writes nothing, when it meets an object for the first time. */
  #writeReference(object: object): boolean {
    const id = this.#ids.findOrAdd(object);
    if (id < 0) return false;
    this.writeByte(Tag.reference);
    this.writeCount(id);
    return true;
  }

  /** Returns false, and writes nothing, if the object proves not to be ordinary. */
  #writeOrdinary(object: object): boolean {
    const start = this.length;
    this.writeByte(Tag.object);
    let hint = 0;
    // V8 reads keys and values from the object's shape in this loop, and drops the check.
    for (const key in object) {
      if (!Object.prototype.hasOwnProperty.call(object, key)) continue;
      hint = (hint * 33 + key.length) & 0xffff;
      this.writeLikelyKey(key, hint);
      this.#writeValue((object as Properties)[key]);
    }
    if (this.length === start + 1 && hasHiddenState(object)) {
      this.length = start;
      return false;
    }
    this.writeByte(Tag.end);
    return true;
  }

  #writeProperties(object: object, keys: readonly string[]): void {
    for (let i = 0; i < keys.length; i++) {
      const key = keys[i];
      if (!Object.hasOwn(object, key)) continue;
      this.writeKey(key);
      this.#writeValue((object as Properties)[key]);
    }
    this.writeByte(Tag.end);
  }

  #writeArray(array: unknown[]): void {
    const { length } = array;
    let names = namesOf(array, length);
    this.writeByte(names ? Tag.array : Tag.sparseArray);
    this.writeCount(length);
    if (!names) {
      this.#writeProperties(array, Object.keys(array));
      return;
    }

    let hasObjects = false;
    let run: string[] | undefined;
    let runSize = 0;
    for (let i = 0; i < length; i++) {
      const element = array[i];
      const joinsRun = typeof element === 'string' && length >= MIN_ARRAY_WITH_RUNS;
      if (run && !(joinsRun && (runSize += element.length) <= MAX_RUN)) {
        this.writeStrings(run);
        run = undefined;
      }
      if (typeof element === 'number') {
        this.writeNumber(element);
      } else if (joinsRun) {
        if (run) {
          run.push(element);
        } else {
          run = [element];
          runSize = element.length;
        }
      } else if (element !== undefined || Object.hasOwn(array, i)) {
        hasObjects ||= typeof element === 'object';
        this.#writeValue(element);
      } else {
        this.#writeAfterHole(array, i, length);
        return;
      }
    }
    if (run) this.writeStrings(run);
    // V8 lists a dense array's names after its elements, whose getters may have added some.
    if (hasObjects) names = namesOf(array, length) ?? Object.keys(array).filter(isName);
    if (names === NO_KEYS) this.writeByte(Tag.end);
    else this.#writeProperties(array, names);
  }

  #writeAfterHole(array: unknown[], hole: number, length: number): void {
    this.writeByte(Tag.end);
    const rest = Object.keys(array).filter((key) => isName(key) || (+key > hole && +key < length));
    this.#writeProperties(array, rest);
  }

  /**
   * Writes an object with internal state, and returns the values in it, if it can hold any. This
   * uses the built-in methods, which the object cannot override.
   */
  #writeSpecial(object: object): unknown[] | undefined {
    const handle = this.#packer?.takeHandle(object) ?? -1;
    if (handle !== -1) {
      this.writeByte(Tag.handle);
      this.writeCount(handle);
    } else if (ArrayBuffer.isView(object)) {
      this.#writeView(object);
    } else if (types.isDate(object)) {
      this.writeByte(Tag.date);
      this.writeFloat64(timeOf(object));
    } else if (types.isMap(object)) {
      this.writeByte(Tag.map);
      const items: unknown[] = [];
      Map.prototype.forEach.call(object, (value, key) => items.push(key, value));
      return items;
    } else if (types.isSet(object)) {
      this.writeByte(Tag.set);
      return Array.from<unknown>(Set.prototype.values.call(object));
    } else if (types.isNativeError(object)) {
      return this.#writeError(object);
    } else if (types.isArrayBuffer(object)) {
      this.#writeArrayBuffer(object);
    } else if (types.isRegExp(object)) {
      const { source, flags } = new RegExp(object);
      this.writeByte(Tag.regExp);
      this.writeString(source);
      this.writeString(flags);
    } else if (types.isBoxedPrimitive(object)) {
      this.writeByte(Tag.boxed);
      this.#writePrimitive(unbox(object));
    } else {
      const ordinary = toOrdinary(object);
      this.writeByte(Tag.object);
      this.#writeProperties(ordinary, Object.keys(ordinary));
    }
    return undefined;
  }

  #writeItems(items: unknown[] | undefined): void {
    if (!items) return;
    for (let i = 0; i < items.length; i++) this.#writeValue(items[i]);
    this.writeByte(Tag.end);
  }

  #writeView(view: ArrayBufferView): void {
    checkView('An array in it', view);
    const name =
      view.constructor === Buffer ? '[object Buffer]' : Object.prototype.toString.call(view);
    const bytes = view instanceof Uint8Array ? view : bytesOf(view);
    const isExternal = this.#packer?.takeBytes(bytes) === true;
    this.writeByte(isExternal ? Tag.externalView : Tag.view);
    this.writeByte(VIEW_CODES.get(name) ?? refuse(view));
    if (isExternal) this.writeCount(bytes.length);
    else this.writeBytes(bytes);
  }

  #writeArrayBuffer(buffer: ArrayBuffer): void {
    const read = (name: string): unknown => Reflect.get(ArrayBuffer.prototype, name, buffer);
    // This throws if the buffer is empty because it has been detached.
    if (read('byteLength') === 0) cloneWithV8(buffer);
    const bytes = new Uint8Array(buffer);
    if (read('resizable') === true) {
      const { resizableBuffers } = this.#limits;
      if (++this.#resizableBuffers > resizableBuffers) {
        const excess =
          resizableBuffers === 0
            ? 'a resizable buffer; send a view of that'
            : `more than ${resizableBuffers} resizable buffers`;
        throw new RangeError(`It has ${excess}`);
      }
      this.writeByte(Tag.resizableBuffer);
      this.writeCount(read('maxByteLength') as number);
    } else if (this.#packer?.takeBytes(bytes) === true) {
      this.writeByte(Tag.externalBuffer);
      this.writeCount(bytes.length);
      return;
    } else {
      this.writeByte(Tag.arrayBuffer);
    }
    this.writeBytes(bytes);
  }

  /** Returns a list of the cause. Only an own data property counts as the message or the cause. */
  #writeError(error: { name: unknown; stack?: unknown }): unknown[] {
    const message = Object.getOwnPropertyDescriptor(error, 'message');
    const cause = Object.getOwnPropertyDescriptor(error, 'cause');
    this.writeByte(Tag.error);
    this.writeByte(Math.max(0, ERROR_NAMES.indexOf(toText(error.name))));
    this.#writePrimitive(message && 'value' in message ? toText(message.value) : undefined);
    const { stack } = error;
    this.#writePrimitive(typeof stack === 'string' ? stack : undefined);
    return cause && 'value' in cause ? [cause.value] : [];
  }
}

/**
 * Returns an array's keys other than its indexes, or `undefined` if it has found a hole. It does
 * not search a long array for holes.
 */
function namesOf(array: unknown[], length: number): readonly string[] | undefined {
  if (length > MAX_LISTED_ARRAY && hasOnlyElements(array)) return NO_KEYS;
  const keys = Object.keys(array);
  // Indexes come first, in ascending order.
  if (length > 0 && keys[length - 1] !== String(length - 1)) return undefined;
  return keys.length === length ? NO_KEYS : keys.slice(length).filter(isName);
}

const isName = (key: string): boolean => !isIndex(key);

/** Unlike `String`, this throws for a symbol, as V8 does. */
const toText = (value: unknown): string => ''.concat(value as string);

function unbox(boxed: object): unknown {
  if (types.isNumberObject(boxed)) return Number.prototype.valueOf.call(boxed);
  if (types.isStringObject(boxed)) return String.prototype.valueOf.call(boxed);
  if (types.isBooleanObject(boxed)) return Boolean.prototype.valueOf.call(boxed);
  return types.isSymbolObject(boxed) ? refuse(boxed) : BigInt.prototype.valueOf.call(boxed);
}
