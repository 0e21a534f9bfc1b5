import { SystemError } from '../../support/system-error.js';
import { errno } from '../native.js';

/** The error for the native call that has just failed and set errno. */
export const lastError = (syscall: string): SystemError => new SystemError(syscall, errno());

/** Returns the result of a call that signals failure by -1 and errno, or throws. */
export function checked(syscall: string, result: number): number {
  if (result === -1) throw lastError(syscall);
  return result;
}
