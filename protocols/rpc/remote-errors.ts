/** What a handler has thrown, as it travels in an Error frame. */
import { inspect } from 'node:util';
import { DatError } from '../channel/index.js';

interface ErrorRecord {
  readonly name: string;
  readonly message: string;
  readonly code: string | number | undefined;
  readonly stack: string | undefined;
}

/** In characters. At two bytes for each, a record still fits in its frame. */
const MAX_LENGTH = { name: 200, message: 3500, stack: 4000 };

const BUILT_IN = new Map<unknown, ErrorConstructor>(
  [EvalError, RangeError, ReferenceError, SyntaxError, TypeError, URIError].map((type) => [
    type.name,
    type,
  ]),
);

const textOf = (value: unknown, limit: number): string | undefined =>
  typeof value === 'string' ? value.slice(0, limit) : undefined;

/** Takes only the four fields, from what was thrown or from a peer's record. */
export function describeError(thrown: unknown, withStack: boolean): ErrorRecord {
  try {
    const isObject = typeof thrown === 'object' && thrown !== null;
    const fields = isObject
      ? thrown
      : { message: typeof thrown === 'string' ? thrown : inspect(thrown) };
    const { name, message, code, stack } = fields as Record<string, unknown>;
    return {
      name: textOf(name, MAX_LENGTH.name) ?? 'Error',
      message: textOf(message, MAX_LENGTH.message) ?? 'The handler failed, with no message',
      code: typeof code === 'number' ? code : textOf(code, MAX_LENGTH.name),
      stack: withStack ? textOf(stack, MAX_LENGTH.stack) : undefined,
    };
  } catch {
    return describeError('The handler failed, with an error that cannot be read', false);
  }
}

/** Without the server's stack, the error's has no frames: those of the decoder would mislead. */
export function errorFrom(record: unknown): Error {
  const { name, message, code, stack } = describeError(record, true);
  const error =
    name === 'DatError'
      ? new DatError(code as DatError['code'], message)
      : new (BUILT_IN.get(name) ?? Error)(message);
  if (error.name !== name) error.name = name;
  error.stack = stack ?? `${name}: ${message}`;
  return code === undefined ? error : Object.assign(error, { code });
}
