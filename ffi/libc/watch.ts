/** Tells the event loop to call us while a descriptor is readable. */
import { createSocket } from 'node:dgram';
import { checked } from './errno.js';
import {
  AF_INET,
  F_GETFL,
  F_SETFL,
  libc,
  O_CLOEXEC,
  O_NONBLOCK,
  SOCK_CLOEXEC,
  SOCK_DGRAM,
} from './libc.js';

export interface Watcher {
  /** Stops watching. A second call does nothing. */
  close(): void;
}

export function setNonBlocking(descriptor: number): void {
  const flags = checked('fcntl', libc().fcntl(descriptor, F_GETFL, 0));
  checked('fcntl', libc().fcntl(descriptor, F_SETFL, flags | O_NONBLOCK));
}

/**
 * Calls `onReadable` on each turn of the event loop in which the descriptor is readable. It does
 * not keep the process alive. The descriptor must not be a socket: watch an epoll set instead.
 *
 * koffi's poll aborts the process if it fires while its thread is ending; Node's own handles do
 * not. So Node adopts a UDP socket, and a copy of our descriptor then takes that socket's place.
 * Node tries to receive whenever it is readable, gets ENOTSOCK, and reports that without stopping.
 */
export function watchDescriptor(descriptor: number, onReadable: () => void): Watcher {
  const fd = checked('socket', libc().socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  let open = true;
  const socket = createSocket('udp4').on('error', () => open && onReadable());
  socket.bind({ fd, exclusive: true }).unref();
  checked('dup3', libc().dup3(descriptor, fd, O_CLOEXEC));
  return {
    close(): void {
      if (open) socket.close();
      open = false;
    },
  };
}
