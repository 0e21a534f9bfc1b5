import { lazyLibrary } from '../native.js';
import { checked } from './errno.js';
import { O_CLOEXEC } from './libc.js';

const calls = lazyLibrary(null, { pipe2: 'int pipe2(void *, int)' });

/** A real pipe. What Node calls a pipe to a child is a socket. The caller must close both ends. */
export function createPipe(): { readEnd: number; writeEnd: number } {
  const ends = new Int32Array(2);
  checked('pipe2', calls().pipe2(ends, O_CLOEXEC));
  return { readEnd: ends[0], writeEnd: ends[1] };
}
