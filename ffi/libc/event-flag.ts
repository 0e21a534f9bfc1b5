import { readSync, writeSync } from 'node:fs';
import { lazyLibrary } from '../native.js';
import { closeDescriptor, own } from '../ownership.js';
import { checked } from './errno.js';
import { O_CLOEXEC, O_NONBLOCK } from './libc.js';

const calls = lazyLibrary(null, { eventfd: 'int eventfd(uint32_t, int)' });

/** An eventfd that is readable while the flag is raised. */
export class EventFlag {
  readonly descriptor = checked('eventfd', calls().eventfd(0, O_CLOEXEC | O_NONBLOCK));
  private readonly counter = new BigUint64Array(1);

  constructor() {
    own('descriptor', this.descriptor);
  }

  raise(): void {
    this.counter[0] = 1n;
    writeSync(this.descriptor, new Uint8Array(this.counter.buffer));
  }

  lower(): void {
    // The application may have read the eventfd itself, and so reset it. Raising the flag first
    // ensures that our read does not fail with EAGAIN.
    this.raise();
    readSync(this.descriptor, this.counter);
  }

  close(): void {
    closeDescriptor(this.descriptor);
  }
}
