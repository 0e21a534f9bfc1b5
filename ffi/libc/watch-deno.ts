/**
 * `watchDescriptor` for Deno, whose sockets adopt no other kind of descriptor, and whose `uv_poll_t`
 * may fire after it has been freed. A thread's watched descriptors join one epoll set, and Deno's own
 * FFI waits for that in `poll`, on a thread of its pool.
 */
import { DatError } from '../../support/errors.js';
import { viewAt } from '../memory/memory.js';
import { lazyLibrary } from '../native.js';
import { Epoll, EPOLLIN } from './epoll.js';
import { pollfd, POLLIN } from './libc.js';
import type { Watcher } from './watch.js';

type Poll = (descriptors: bigint, count: bigint, timeoutMs: number) => Promise<number>;
type Unref = (promise: Promise<unknown>) => void;

declare const Deno: {
  readonly internal: symbol;
  readonly [key: symbol]: { core?: { unrefOpPromise?: Unref } } | undefined;
  dlopen(soname: string, symbols: object): { symbols: { poll: Poll } };
};

const calls = lazyLibrary(null, { calloc: 'uintptr_t calloc(size_t, size_t)' });

const POLL = { parameters: ['usize', 'usize', 'i32'], result: 'i32', nonblocking: true };
/** Nothing can interrupt the call, so this is how long it outlives a worker, or the last watcher. */
const POLL_TIMEOUT_MS = 1000;

class WatchedSet {
  private readonly callbacks = new Map<number, () => void>();
  private readonly poll = Deno.dlopen('libc.so.6', { poll: POLL }).symbols.poll;
  private readonly epoll = new Epoll();
  /** Never freed, since `poll` may write it after this thread's heap has gone. */
  private readonly request = calls().calloc(1, pollfd.size);
  private isWaiting = false;

  constructor(private readonly unref: Unref) {
    const view = viewAt(this.request, pollfd.size);
    view.setInt32(pollfd.at.fd, this.epoll.descriptor, true);
    view.setUint16(pollfd.at.events, POLLIN, true);
  }

  watch(descriptor: number, onReadable: () => void): Watcher {
    this.epoll.add(descriptor, EPOLLIN);
    this.callbacks.set(descriptor, onReadable);
    this.wait();
    let open = true;
    return {
      close: () => {
        if (open && this.callbacks.delete(descriptor)) this.epoll.remove(descriptor);
        open = false;
      },
    };
  }

  private wait(): void {
    if (this.isWaiting || this.callbacks.size === 0) return;
    this.isWaiting = true;
    const polled = this.poll(BigInt(this.request), 1n, POLL_TIMEOUT_MS);
    this.unref(polled);
    void polled.then(() => this.notify());
  }

  private notify(): void {
    const { epoll } = this;
    try {
      const count = epoll.poll();
      for (let index = 0; index < count; index++) this.callbacks.get(epoll.descriptorAt(index))?.();
    } finally {
      this.isWaiting = false;
      this.wait();
    }
  }
}

let watched: WatchedSet | undefined;

export function watchInDeno(descriptor: number, onReadable: () => void): Watcher {
  // No public call keeps a pending FFI call from keeping the process alive.
  const unref = Deno[Deno.internal]?.core?.unrefOpPromise;
  if (unref === undefined) {
    const message = `udapl cannot wait for events on Deno ${process.versions.deno}; use Node`;
    throw new DatError('DAT_PROVIDER_NOT_FOUND', message);
  }
  return (watched ??= new WatchedSet(unref)).watch(descriptor, onReadable);
}
