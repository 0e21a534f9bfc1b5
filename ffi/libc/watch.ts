/** Tells the event loop to call us while a descriptor is readable. */
import { createSocket, type Socket } from 'node:dgram';
import { isBun, isDeno } from '../../support/js-runtime.js';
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
import { watchInBun } from './watch-bun.js';
import { watchInDeno } from './watch-deno.js';

export interface Watcher {
  /** Stops watching. A second call does nothing. */
  close(): void;
}

export function setNonBlocking(descriptor: number): void {
  const flags = checked('fcntl', libc().fcntl(descriptor, F_GETFL, 0));
  checked('fcntl', libc().fcntl(descriptor, F_SETFL, flags | O_NONBLOCK));
}

/** The part of Node's internal state of a UDP socket that `skipErrorObjects` uses. */
interface SocketState {
  handle?: { onmessage?: unknown };
}

/**
 * Replaces the callback in which Node builds an `Error` for a failed receive, since that costs more
 * than the rest of a wake-up. The callback is internal: if it is not found, `'error'` still fires.
 */
function skipErrorObjects(socket: Socket, onFailure: () => void): void {
  for (const key of Object.getOwnPropertySymbols(socket)) {
    const handle = (Reflect.get(socket, key) as SocketState | null | undefined)?.handle;
    if (typeof handle?.onmessage === 'function') handle.onmessage = onFailure;
  }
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
  if (isBun) return watchInBun(descriptor, onReadable);
  if (isDeno) return watchInDeno(descriptor, onReadable);
  const fd = checked('socket', libc().socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  let open = true;
  const notify = (): void => {
    if (open) onReadable();
  };
  const socket = createSocket('udp4').on('error', notify);
  socket.bind({ fd, exclusive: true }).unref();
  skipErrorObjects(socket, notify);
  checked('dup3', libc().dup3(descriptor, fd, O_CLOEXEC));
  return {
    close(): void {
      if (open) socket.close();
      open = false;
    },
  };
}
