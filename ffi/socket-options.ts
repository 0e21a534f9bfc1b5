/** Options that stream and datagram sockets share. */
import { constants } from './layout.js';
import { AF_INET6 } from './libc.js';
import { socketCalls, SOL_SOCKET } from './socket.js';
import { checked } from './system-error.js';

const C = constants({
  SO_REUSEADDR: 2,
  IPPROTO_IP: 0,
  IP_TOS: 1,
  IPPROTO_IPV6: 41,
  IPV6_TCLASS: 67,
});

export const { IPPROTO_IP, IPPROTO_IPV6 } = C;

export function setSocketOption(
  socket: number,
  level: number,
  name: number,
  value: number | Uint8Array,
): void {
  const bytes = typeof value === 'number' ? Int32Array.of(value) : value;
  checked('setsockopt', socketCalls().setsockopt(socket, level, name, bytes, bytes.byteLength));
}

export function allowAddressReuse(socket: number): void {
  setSocketOption(socket, SOL_SOCKET, C.SO_REUSEADDR, 1);
}

/** `family` is that of the peer, since an IPv6 socket may be carrying IPv4. */
export function setTypeOfService(socket: number, family: number, value: number): void {
  if (family === AF_INET6) setSocketOption(socket, IPPROTO_IPV6, C.IPV6_TCLASS, value);
  else setSocketOption(socket, IPPROTO_IP, C.IP_TOS, value);
}
