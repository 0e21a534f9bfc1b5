import { constants } from 'node:os';
import { getSystemErrorMap } from 'node:util';

export const Errno = constants.errno;

/** A failed native call, shaped like Node's own system errors. */
export class SystemError extends Error {
  /** The symbolic name, such as `'ENOMEM'`. */
  readonly code: string;
  /** Always positive, whichever sign the library used. */
  readonly errno: number;
  readonly syscall: string;

  constructor(syscall: string, number: number) {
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
