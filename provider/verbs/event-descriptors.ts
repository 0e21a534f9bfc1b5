/**
 * The file descriptors of a device's CQ, asynchronous and rdma_cm events. The event loop watches
 * them, and a busy loop polls them with `check`.
 */
import { libc, pollfd, POLLIN } from '../../ffi/libc/libc.js';
import { setNonBlocking, watchDescriptor, type Watcher } from '../../ffi/libc/watch.js';
import { Scratch } from '../../ffi/memory/memory.js';
import { bindArguments } from './calls.js';

export interface DescriptorReader {
  readonly descriptor: number;
  /** Handles the pending events, without blocking. */
  read(): void;
}

export class EventDescriptors {
  private readonly table: Scratch;
  private readonly poll: () => number;
  private readonly watchers: Watcher[];

  constructor(private readonly sources: readonly DescriptorReader[]) {
    this.table = new Scratch(sources.length * pollfd.size);
    this.poll = bindArguments(libc().poll, this.table.address, sources.length, 0);
    this.watchers = sources.map((source, index) => {
      setNonBlocking(source.descriptor);
      this.table.view.setInt32(index * pollfd.size + pollfd.at.fd, source.descriptor, true);
      this.table.view.setUint16(index * pollfd.size + pollfd.at.events, POLLIN, true);
      return watchDescriptor(source.descriptor, () => source.read());
    });
  }

  /** Reads the sources that `poll(2)` finds readable, and returns whether there were any. */
  check(): boolean {
    if (this.poll() <= 0) return false;
    for (let index = 0; index < this.sources.length; index++) {
      const ready = this.table.view.getUint16(index * pollfd.size + pollfd.at.revents, true);
      if (ready !== 0) this.sources[index].read();
    }
    return true;
  }

  close(): void {
    for (const watcher of this.watchers) watcher.close();
  }
}
