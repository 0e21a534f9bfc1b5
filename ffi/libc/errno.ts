import { constants } from 'node:os';
import { getSystemErrorMap } from 'node:util';
import { errno } from '../native.js';

export const Errno = constants.errno;

/** A failed native call, shaped like Node's own system errors. */
export class SystemError extends Error {
  /** The symbolic name, such as `'ENOMEM'`. */
  readonly code: string;
  /** Always positive, whichever sign the library used. */
  readonly errno: number;
  readonly syscall: string;

  constructor(syscall: string, number: number = errno()) {
    const positive = Math.abs(number);
    const known = Object.entries(Errno).find(([, value]) => value === positive)?.[0];
    const [code, meaning] = getSystemErrorMap().get(-positive) ?? [known ?? `errno ${positive}`];
    super(`${syscall}: ${meaning === undefined ? code : `${meaning} (${code})`}`);
    this.name = 'SystemError';
    this.code = code;
    this.errno = positive;
    this.syscall = syscall;
  }
}

/** Passes on the result of a call that signals failure by -1 and errno. */
export function checked(syscall: string, result: number): number {
  if (result === -1) throw new SystemError(syscall);
  return result;
}
