import { invalidParameter } from '../../support/arguments.js';
import type { Handler } from './types.js';

export interface Method {
  readonly name: string;
  readonly handler: Handler;
}

/**
 * Lists the functions that are a service's own properties or, for an instance, methods of its own class.
 * Inherited ones, such as those of an `EventEmitter`, are left out, and no getter is run.
 */
export function methodsOf(service: object): Method[] {
  if (typeof service !== 'object' || service === null) {
    throw invalidParameter('The service', 'an object of functions', service);
  }
  const prototype = Object.getPrototypeOf(service) as object | null;
  const isInstance = prototype !== null && isClassPrototype(prototype);
  const properties = new Map([
    ...(isInstance ? propertiesOf(prototype).filter(([name]) => name !== 'constructor') : []),
    ...propertiesOf(service),
  ]);
  const methods = [...properties].flatMap(([name, value]) =>
    typeof value === 'function' ? [{ name, handler: (value as Handler).bind(service) }] : [],
  );
  if (methods.length > 0) return methods;
  throw invalidParameter('The service', 'an object with a method of its own', service);
}

const propertiesOf = (object: object): [string, unknown][] =>
  Object.entries(Object.getOwnPropertyDescriptors(object)).map(([name, { value }]) => [
    name,
    value,
  ]);

/** A test of the source also leaves out `Object` of another realm, and `Map` and its like. */
function isClassPrototype(prototype: object): boolean {
  const type: unknown = Object.getOwnPropertyDescriptor(prototype, 'constructor')?.value;
  return typeof type === 'function' && Function.prototype.toString.call(type).startsWith('class');
}
