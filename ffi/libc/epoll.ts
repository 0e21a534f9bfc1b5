/** A level-triggered epoll set. It is polled with a timeout of 0, and so never blocks. */
import { constants, struct, u32, u64 } from '../layout.js';
import { Scratch } from '../memory/memory.js';
import { lazyLibrary } from '../native.js';
import { closeDescriptor, own } from '../ownership.js';
import { checked } from './errno.js';

const calls = lazyLibrary(null, {
  epoll_create1: 'int epoll_create1(int)',
  epoll_ctl: 'int epoll_ctl(int, int, int, void *)',
  epoll_wait: 'int epoll_wait(int, uintptr_t, int, int)',
});

export const { EPOLLIN, EPOLLOUT } = constants({ EPOLLIN: 1, EPOLLOUT: 4 });

const C = constants({
  EPOLL_CLOEXEC: 0o2000000,
  EPOLL_CTL_ADD: 1,
  EPOLL_CTL_DEL: 2,
  EPOLL_CTL_MOD: 3,
});

const epollEvent = struct(
  'struct epoll_event',
  { events: u32, data: u64 },
  { packed: process.arch === 'x64' },
);

const MAX_EVENTS = 64;

export class Epoll {
  readonly descriptor: number;
  /** Returns how many descriptors are ready. `descriptorAt` and `eventsAt` describe them. */
  readonly poll: () => number;
  private readonly ready: DataView;
  private readonly change = new Scratch(epollEvent.size);

  constructor() {
    const { epoll_create1, epoll_wait } = calls();
    const descriptor = checked('epoll_create1', epoll_create1(C.EPOLL_CLOEXEC));
    own('descriptor', descriptor);
    const { view, address } = new Scratch(MAX_EVENTS * epollEvent.size);
    this.descriptor = descriptor;
    this.ready = view;
    this.poll = () => epoll_wait(descriptor, address, MAX_EVENTS, 0);
  }

  descriptorAt(index: number): number {
    return this.ready.getInt32(index * epollEvent.size + epollEvent.at.data, true);
  }

  eventsAt(index: number): number {
    return this.ready.getInt32(index * epollEvent.size + epollEvent.at.events, true);
  }

  add(descriptor: number, events: number): void {
    checked('epoll_ctl', this.control(C.EPOLL_CTL_ADD, descriptor, events));
  }

  modify(descriptor: number, events: number): void {
    checked('epoll_ctl', this.control(C.EPOLL_CTL_MOD, descriptor, events));
  }

  remove(descriptor: number): void {
    this.control(C.EPOLL_CTL_DEL, descriptor, 0);
  }

  close(): void {
    closeDescriptor(this.descriptor);
  }

  private control(operation: number, descriptor: number, events: number): number {
    this.change.view.setInt32(epollEvent.at.events, events, true);
    this.change.view.setInt32(epollEvent.at.data, descriptor, true);
    return calls().epoll_ctl(this.descriptor, operation, descriptor, this.change.bytes);
  }
}
