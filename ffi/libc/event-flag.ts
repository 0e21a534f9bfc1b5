import { lazyLibrary } from '../native.js';
import { closeDescriptor, own } from '../ownership.js';
import { checked } from './errno.js';
import { O_CLOEXEC, O_NONBLOCK } from './libc.js';

const calls = lazyLibrary(null, {
  eventfd: 'int eventfd(uint32_t, int)',
  eventfd_read: 'int eventfd_read(int, void *)',
  eventfd_write: 'int eventfd_write(int, uint64_t)',
});

/** An eventfd that is readable while the flag is raised. */
export class EventFlag {
  readonly descriptor = checked('eventfd', calls().eventfd(0, O_CLOEXEC | O_NONBLOCK));
  private readonly counter = new BigUint64Array(1);

  constructor() {
    own('descriptor', this.descriptor);
  }

  raise(): void {
    checked('eventfd_write', calls().eventfd_write(this.descriptor, 1));
  }

  lower(): void {
    // This fails with EAGAIN if the application has read the eventfd itself, and so reset it.
    calls().eventfd_read(this.descriptor, this.counter);
  }

  close(): void {
    closeDescriptor(this.descriptor);
  }
}
