import { closeSync, openSync } from 'node:fs';
import koffi from 'koffi';

const RLIMIT_NOFILE = 7;
const setrlimit = koffi.load(null).func('int setrlimit(int, void *)');

/** Uses up all of the process's descriptors but `count`, until the result is called. */
export function leaveDescriptors(count) {
  setrlimit(RLIMIT_NOFILE, BigUint64Array.of(256n, 256n));
  const taken = [];
  try {
    for (;;) taken.push(openSync('/dev/null'));
  } catch {
    for (const file of taken.splice(0, count)) closeSync(file);
  }
  return () => taken.forEach((file) => closeSync(file));
}
