/**
 * Tells ordinary objects, which are only their properties, from those with internal state, without
 * running a getter. V8 reads an object's instance type; JavaScript needs a native call for each
 * type, so the common cases are settled from the prototype. The results differ only in these:
 *
 * - An object with internal state, whose prototype was replaced by an ordinary one, is sent as its
 *   properties if it has any, unless it is an array, a view, a date, a RegExp, an error, or a boxed
 *   number, string or boolean. So is one with none, of a type that `hasHiddenState` does not list.
 * - An ordinary object that inherits from a class such as Promise is copied by `node:v8`, so it no
 *   longer shares objects with the rest of the value.
 * - A long array's elements are sent even if they are inherited, or are not enumerable.
 */
import { inspect, types } from 'node:util';
import { cloneWithV8, refuse } from './fallback.js';

/** Prototypes of classes whose instances have proved to be ordinary. */
const ordinaryPrototypes = new WeakSet<object>();

const ITERATOR_PROTOTYPE = prototypeOf(prototypeOf([].values()) as object);
const NATIVE_SOURCE = /^function (\w*)\(\) \{\s+\[native code\]\s+\}$/;
/** The built-in classes whose true instances the encoder has recognised by other means. */
const RECOGNISED = /^(Object|Array|Date|RegExp|Map|Set|\w*Error)$/;

const INSPECT_OPTIONS = {
  maxArrayLength: 0,
  depth: 0,
  breakLength: Infinity,
  compact: 3,
  colors: false,
  customInspect: false,
  getters: false,
  showHidden: false,
};

function prototypeOf(object: object): object | null {
  return Object.getPrototypeOf(object) as object | null;
}

/**
 * The quick test, for an object that is no Proxy. It passes a Map, a promise or the like whose
 * prototype was replaced, so ask `hasHiddenState` too if the object has no properties.
 */
export function looksOrdinary(object: object): boolean {
  const prototype = prototypeOf(object);
  return (
    (prototype === Object.prototype || prototype === null || ordinaryPrototypes.has(prototype)) &&
    !(Symbol.toStringTag in object) &&
    Object.prototype.toString.call(object) === '[object Object]' &&
    !ArrayBuffer.isView(object)
  );
}

/** Whether an object is of a type that `looksOrdinary` misses. */
export function hasHiddenState(object: object): boolean {
  return (
    types.isMap(object) ||
    types.isSet(object) ||
    types.isAnyArrayBuffer(object) ||
    types.isBoxedPrimitive(object) ||
    types.isPromise(object) ||
    types.isWeakMap(object) ||
    types.isWeakSet(object) ||
    types.isExternal(object)
  );
}

/**
 * For an object of no type that the format has: returns an ordinary object with its properties,
 * which is nearly always the object itself, or throws if `node:v8` does.
 */
export function toOrdinary(object: object): object {
  const prototype = prototypeOf(object);
  const isKnown = prototype === null || ordinaryPrototypes.has(prototype);
  const isBuiltIn = !isKnown && inheritsFromBuiltIn(prototype);
  const isSuspect =
    isBuiltIn ||
    object === globalThis ||
    hasHiddenState(object) ||
    types.isArgumentsObject(object) ||
    types.isModuleNamespaceObject(object) ||
    // Some of Node's native objects have a prototype that is written in JavaScript.
    (!isKnown && Object.keys(object).length === 0);
  const ordinary = isSuspect ? (cloneWithV8(object) as object) : object;
  if (isSuspect && prototypeOf(ordinary) !== Object.prototype) refuse(ordinary);
  if (!isKnown && !isBuiltIn) ordinaryPrototypes.add(prototype);
  return ordinary;
}

function inheritsFromBuiltIn(prototype: object | null): boolean {
  for (let link = prototype; link !== null && !types.isProxy(link); link = prototypeOf(link)) {
    if (link === ITERATOR_PROTOTYPE) return true;
    const type: unknown = Object.getOwnPropertyDescriptor(link, 'constructor')?.value;
    if (typeof type !== 'function') continue;
    const name = NATIVE_SOURCE.exec(Function.prototype.toString.call(type))?.[1];
    if (name !== undefined && !RECOGNISED.test(name)) return true;
  }
  return false;
}

/**
 * Whether a long array certainly has no properties but its elements. `Object.keys` makes a string
 * for each index; `inspect` is the only public way to list the other keys alone.
 */
export function hasOnlyElements(array: unknown[]): boolean {
  return (
    prototypeOf(array) === Array.prototype &&
    inspect(array, INSPECT_OPTIONS) === `[ ... ${array.length} more items ]`
  );
}
