import { inspect, type InspectOptions } from 'node:util';

/**
 * Formats a public object for `util.inspect`, with only `state` as its properties. Its own fields
 * lead to every object of the progress engine, which would print as megabytes.
 */
export function printState(object: object, state: object, options: InspectOptions): string {
  return `${object.constructor.name} ${inspect(state, options)}`;
}
