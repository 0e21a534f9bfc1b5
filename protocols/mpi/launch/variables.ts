/** Reads a launcher's environment variables, with errors that name them. */
import { invalidState, show } from '../../../support/arguments.js';
import { integerOf } from '../pmi/lines.js';

export type Env = Readonly<Record<string, string | undefined>>;

export function requiredVariable(env: Env, name: string): string {
  const text = env[name];
  if (text !== undefined) return text;
  throw invalidState(`This process is one of several ranks, but ${name} is not set`);
}

export function integerVariable(env: Env, name: string, min: number, max = 2 ** 24): number {
  const text = requiredVariable(env, name);
  const value = integerOf(text) ?? NaN;
  if (value >= min && value <= max) return value;
  throw invalidState(`${name} must be an integer from ${min} to ${max}, not ${show(text)}`);
}
