/** A promise that is settled when a descriptor fires must go on, with no other event to help it. */
import { EventFlag } from '../../../dist/ffi/libc/event-flag.js';
import { watchDescriptor } from '../../../dist/ffi/libc/watch.js';

const flag = new EventFlag();
const deadline = setTimeout(() => console.log('stalled'), 30_000);
await new Promise((resolve) => {
  watchDescriptor(flag.descriptor, () => {
    flag.lower();
    resolve();
  });
  flag.raise();
});
clearTimeout(deadline);
console.log('woken');
