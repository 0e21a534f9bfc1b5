/** Socket options. Those that only UDP has are in datagram-socket.ts. */
import { constants, int } from '../layout.js';
import { checked } from './errno.js';
import { AF_INET6, libc } from './libc.js';

const C = constants({
  SOL_SOCKET: 1,
  SO_REUSEADDR: 2,
  SO_KEEPALIVE: 9,
  SO_REUSEPORT: 15,
  IPPROTO_IP: 0,
  IP_TOS: 1,
  IPPROTO_IPV6: 41,
  IPV6_V6ONLY: 26,
  IPV6_TCLASS: 67,
  IPPROTO_TCP: 6,
  TCP_NODELAY: 1,
  TCP_MAXSEG: 2,
  TCP_KEEPIDLE: 4,
  TCP_KEEPINTVL: 5,
  TCP_KEEPCNT: 6,
  TCP_CONGESTION: 13,
});

export const { SOL_SOCKET, IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP } = C;

export function setSocketOption(
  socket: number,
  level: number,
  name: number,
  value: number | Uint8Array,
): void {
  const bytes = typeof value === 'number' ? Int32Array.of(value) : value;
  checked('setsockopt', libc().setsockopt(socket, level, name, bytes, bytes.byteLength));
}

export function allowAddressReuse(socket: number): void {
  setSocketOption(socket, SOL_SOCKET, C.SO_REUSEADDR, 1);
}

/** Lets sockets bind the same port, if they all ask to and belong to the same user. */
export function allowPortReuse(socket: number): void {
  setSocketOption(socket, SOL_SOCKET, C.SO_REUSEPORT, 1);
}

/** Lets an IPv6 socket carry IPv4 too, whatever the system's default. */
export function allowIpv4(socket: number, family: number): void {
  if (family === AF_INET6) setSocketOption(socket, IPPROTO_IPV6, C.IPV6_V6ONLY, 0);
}

/** Sets `IP_TOS` or `IPV6_TCLASS`. Pass the peer's `family`: an IPv6 socket may carry IPv4. */
export function setTypeOfService(socket: number, family: number, value: number): void {
  if (family === AF_INET6) setSocketOption(socket, IPPROTO_IPV6, C.IPV6_TCLASS, value);
  else setSocketOption(socket, IPPROTO_IP, C.IP_TOS, value);
}

export function disableNagle(socket: number): void {
  setSocketOption(socket, IPPROTO_TCP, C.TCP_NODELAY, 1);
}

/**
 * Selects Reno congestion control, which every kernel has and which does not pace. A failure is
 * ignored, since it only costs speed.
 */
export function stopPacing(socket: number): void {
  const name = Buffer.from('reno');
  libc().setsockopt(socket, C.IPPROTO_TCP, C.TCP_CONGESTION, name, name.length);
}

export function enableKeepAlive(
  socket: number,
  timing: { idleSeconds: number; intervalSeconds: number; probes: number },
): void {
  setSocketOption(socket, SOL_SOCKET, C.SO_KEEPALIVE, 1);
  setSocketOption(socket, IPPROTO_TCP, C.TCP_KEEPIDLE, timing.idleSeconds);
  setSocketOption(socket, IPPROTO_TCP, C.TCP_KEEPINTVL, timing.intervalSeconds);
  setSocketOption(socket, IPPROTO_TCP, C.TCP_KEEPCNT, timing.probes);
}

export function maxSegmentSize(socket: number): number {
  const value = new Int32Array(1);
  const size = Int32Array.of(int.size);
  checked('getsockopt', libc().getsockopt(socket, IPPROTO_TCP, C.TCP_MAXSEG, value, size));
  return value[0];
}
