import { familyOf } from '../../../ffi/libc/socket-address.js';
import { allowPortReuse, disableNagle } from '../../../ffi/libc/socket-options.js';
import {
  discardInput,
  listenOn,
  localAddressOf,
  openStreamSocket,
  remoteAddressOf,
  sendFrom,
} from '../../../ffi/libc/socket.js';
import type { SocketAddress } from '../../attributes.js';
import type { Listener } from '../../contract.js';
import { Acceptor, KERNEL_BACKLOG, type RequestReader } from '../../sockets/acceptor.js';
import type { LinkRequest } from '../link.js';
import type { TcpLink } from './link.js';
import { encodeMpa, MpaReader, plainRejection } from './mpa.js';
import { TcpRequest } from './request.js';

/** Accepts TCP connections, and reports those that send a valid MPA request. */
export function listenForMpa(
  link: TcpLink,
  local: SocketAddress,
  reusePort: boolean,
  onRequest: (request: LinkRequest) => void,
): Listener {
  const family = familyOf(local.address);
  const listening = openStreamSocket(family, (socket) => {
    // Accepted sockets inherit the socket options.
    disableNagle(socket);
    if (reusePort) allowPortReuse(socket);
    listenOn(socket, family, local, KERNEL_BACKLOG);
  });
  const readerFor = (socket: number): RequestReader<TcpRequest> => {
    const reader = new MpaReader('request');
    return () => {
      const frame = reader.read(socket);
      return frame && new TcpRequest(link, socket, frame);
    };
  };
  const acceptor = new Acceptor(link.host.descriptors, listening, {
    sourceOf: (socket) => remoteAddressOf(socket).address,
    readerFor,
    reject(socket, privateData) {
      const { address, bytes } = encodeMpa('reply', plainRejection(privateData));
      sendFrom(socket, address, bytes.length);
      // Closing a socket that has unread input resets it.
      discardInput(socket);
    },
    onRequest(request) {
      if (request.frame.markers) request.reject(new Uint8Array(0));
      else onRequest(request);
    },
  });
  return { local: localAddressOf(listening), close: () => acceptor.close() };
}
