/** Tells the event loop to call us while a descriptor is readable. */
import { createSocket } from 'node:dgram';
import { isMainThread } from 'node:worker_threads';
import { AF_INET, F_GETFL, F_SETFL, libc, O_CLOEXEC, O_NONBLOCK } from './libc.js';
import { SOCK_CLOEXEC, SOCK_DGRAM } from './libc.js';
import { type NativePoll, pollReadable } from './native.js';
import { checked } from './system-error.js';

export interface Watcher {
  /** Stops watching. Call it before closing the descriptor; a second call does nothing. */
  close(): void;
}

// A collected poll handle stops silently, and a second poll on one descriptor aborts the process.
const polls = new Map<number, NativePoll>();

export function setNonBlocking(descriptor: number): void {
  const flags = checked('fcntl', libc().fcntl(descriptor, F_GETFL, 0));
  checked('fcntl', libc().fcntl(descriptor, F_SETFL, flags | O_NONBLOCK));
}

/**
 * Calls `onReadable` on each turn of the event loop in which the descriptor is readable. It does
 * not keep the process alive. The descriptor must not be a socket: watch an epoll set instead.
 */
export function watchDescriptor(descriptor: number, onReadable: () => void): Watcher {
  if (polls.has(descriptor)) throw new Error(`Descriptor ${descriptor} is already being watched`);
  let open = true;
  const poll = (isMainThread ? pollReadable : pollInWorker)(descriptor, () => {
    try {
      if (open) onReadable();
    } catch (error) {
      // An exception must not unwind into the native poll.
      queueMicrotask(() => {
        throw error;
      });
    }
  });
  poll.unref();
  polls.set(descriptor, poll);
  return {
    close(): void {
      if (!open) return;
      open = false;
      polls.delete(descriptor);
      poll.close();
    },
  };
}

/**
 * koffi aborts the process if its poll fires in a worker that is being terminated; Node's own
 * handles do not. So a worker lets Node adopt a UDP socket, then puts our descriptor in its place.
 * Node tries to receive whenever that is readable, gets ENOTSOCK, and reports it without stopping.
 */
function pollInWorker(descriptor: number, onReadable: () => void): NativePoll {
  const fd = checked('socket', libc().socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  const socket = createSocket('udp4').on('error', onReadable);
  socket.bind({ fd, exclusive: true });
  checked('dup3', libc().dup3(descriptor, fd, O_CLOEXEC));
  return socket;
}
