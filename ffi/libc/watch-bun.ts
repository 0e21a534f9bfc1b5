import { constants } from '../layout.js';
import { checked } from './errno.js';
import { libc } from './libc.js';
import type { Watcher } from './watch.js';

const { F_DUPFD_CLOEXEC } = constants({ F_DUPFD_CLOEXEC: 1030 });

interface BunSocket {
  unref(): void;
  terminate(): void;
}

interface Handlers {
  open(socket: BunSocket): void;
  data(): void;
  close(socket: BunSocket, error?: Error): void;
}

declare const Bun: { connect(options: { fd: number; socket: Handlers }): Promise<unknown> };

/**
 * `watchDescriptor` for Bun, which aborts in `uv_poll_init` and loses a UDP socket that is replaced.
 * Bun adopts a copy of the descriptor as a stream socket. Once that is readable, Bun gets ENOTSOCK
 * and closes the copy, and we give it another.
 */
export function watchInBun(descriptor: number, onReadable: () => void): Watcher {
  let open = true;
  let adopted: BunSocket | undefined;
  const socket: Handlers = {
    open: (opened) => (adopted = opened).unref(),
    data: () => undefined,
    close(_, error) {
      // With no error, the watcher or the thread is ending.
      if (!open || !error) return;
      adopt();
      onReadable();
    },
  };
  const adopt = (): void => {
    const fd = checked('fcntl', libc().fcntl(descriptor, F_DUPFD_CLOEXEC, 0));
    void Bun.connect({ fd, socket });
  };
  adopt();
  return {
    close(): void {
      open = false;
      adopted?.terminate();
    },
  };
}
