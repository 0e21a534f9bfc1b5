/** Non-blocking UDP sockets. Calls that move bytes return a count, or minus the errno. */
import { array, constants, int, struct, u32, u8 } from '../layout.js';
import { Scratch, writePointer } from '../memory/memory.js';
import { lazyLibrary } from '../native.js';
import { AF_INET, AF_INET6, libc, SOCK_DGRAM } from './libc.js';
import {
  decodeSocketAddress,
  encodeSocketAddress,
  familyOf,
  formatIpv6,
  type IpAddress,
  sockaddrStorage,
} from './socket-address.js';
import {
  allowIpv4,
  IPPROTO_IP,
  IPPROTO_IPV6,
  setSocketOption,
  SOL_SOCKET,
} from './socket-options.js';
import {
  cmsghdr,
  countOrErrno,
  iovec,
  MSG_TRUNC,
  msghdr,
  openSocket,
  socketCalls,
} from './socket.js';

const calls = lazyLibrary(null, {
  recvfrom: 'int recvfrom(int, uintptr_t, size_t, int, uintptr_t, uintptr_t)',
  sendto: 'int sendto(int, uintptr_t, size_t, int, uintptr_t, uint32_t)',
});

const C = constants({
  SO_RCVBUF: 8,
  SO_MEMINFO: 55,
  IP_PKTINFO: 8,
  IP_MULTICAST_IF: 32,
  IP_MULTICAST_ALL: 49,
  IPV6_MULTICAST_IF: 17,
  IPV6_RECVPKTINFO: 49,
  MCAST_JOIN_GROUP: 42,
});

/** `SK_MEMINFO_DROPS`: the index of the count of drops in `SO_MEMINFO`'s array. */
const DROPS = 8;

const inPktinfo = struct('struct in_pktinfo', {
  ipi_ifindex: int,
  ipi_spec_dst: u32,
  ipi_addr: u32,
});
const in6Pktinfo = struct('struct in6_pktinfo', { ipi6_addr: array(u8, 16), ipi6_ifindex: u32 });
const ipMreqn = struct('struct ip_mreqn', {
  imr_multiaddr: u32,
  imr_address: u32,
  imr_ifindex: int,
});
const groupReq = struct('struct group_req', { gr_interface: u32, gr_group: sockaddrStorage });

/** Opens a UDP socket. An IPv6 one carries IPv4 too. */
export function openDatagramSocket(family: number, prepare: (socket: number) => void): number {
  return openSocket(family, SOCK_DGRAM, (socket) => {
    allowIpv4(socket, family);
    prepare(socket);
  });
}

/**
 * Sets `SO_RCVBUF`. The kernel caps it at `net.core.rmem_max`, then doubles it for its overhead.
 */
export function setReceiveBuffer(socket: number, bytes: number): void {
  setSocketOption(socket, SOL_SOCKET, C.SO_RCVBUF, bytes);
}

/** How many datagrams the kernel has dropped on their way into the socket. */
export function droppedByKernel(socket: number): number {
  const info = new Uint32Array(DROPS + 1);
  libc().getsockopt(socket, SOL_SOCKET, C.SO_MEMINFO, info, Int32Array.of(info.byteLength));
  return info[DROPS];
}

/** Sets the interface for outgoing multicast, for each address family that the socket can send. */
export function setMulticastInterface(socket: number, family: number, index: number): void {
  const request = new Scratch(ipMreqn.size);
  request.view.setInt32(ipMreqn.at.imr_ifindex, index, true);
  setSocketOption(socket, IPPROTO_IP, C.IP_MULTICAST_IF, request.bytes);
  if (family === AF_INET6) setSocketOption(socket, IPPROTO_IPV6, C.IPV6_MULTICAST_IF, index);
}

/** Joins a multicast group on the interface with this index, until the socket is closed. */
export function joinGroup(socket: number, group: string, index: number): void {
  const request = new Scratch(groupReq.size);
  request.view.setUint32(groupReq.at.gr_interface, index, true);
  request.bytes.set(encodeSocketAddress({ address: group, port: 0 }).bytes, groupReq.at.gr_group);
  const ipv4 = familyOf(group) === AF_INET;
  // By default Linux also delivers the group from interfaces where only other sockets have joined.
  if (ipv4) setSocketOption(socket, IPPROTO_IP, C.IP_MULTICAST_ALL, 0);
  setSocketOption(socket, ipv4 ? IPPROTO_IP : IPPROTO_IPV6, C.MCAST_JOIN_GROUP, request.bytes);
}

/** A buffer for one datagram and its sender's address, with socket calls that allocate nothing. */
export class DatagramBuffer extends Scratch {
  /** The `struct sockaddr` of the last datagram's sender. */
  readonly sender = new Scratch(sockaddrStorage.size + int.size);
  /** Receives one datagram into this buffer. Returns its whole length, even if truncated. */
  readonly receive: (socket: number) => number;
  readonly send: (socket: number, length: number, to: Scratch) => number;

  constructor(size: number) {
    super(size);
    const { recvfrom, sendto } = calls();
    const { address } = this;
    const { address: name, view } = this.sender;
    const nameLength = name + sockaddrStorage.size;
    this.receive = (socket) => {
      view.setInt32(sockaddrStorage.size, sockaddrStorage.size, true);
      return countOrErrno(recvfrom(socket, address, size, MSG_TRUNC, name, nameLength));
    };
    this.send = (socket, length, to) =>
      countOrErrno(sendto(socket, address, length, 0, to.address, to.bytes.length));
  }
}

/** A received datagram. `reply` sends from `to`, the local address at which it arrived. */
export interface AddressedDatagram {
  readonly bytes: Uint8Array;
  readonly from: IpAddress;
  readonly to: string;
  reply(bytes: Uint8Array): void;
}

/** Turns on `IP_PKTINFO` or its IPv6 counterpart, which `receiveAddressed` needs. */
export function reportDestinations(socket: number, family: number): void {
  if (family === AF_INET) setSocketOption(socket, IPPROTO_IP, C.IP_PKTINFO, 1);
  else setSocketOption(socket, IPPROTO_IPV6, C.IPV6_RECVPKTINFO, 1);
}

/** Offsets in one buffer: | msghdr | iovec | sockaddr | control data | payload | */
const VECTOR = msghdr.size;
const NAME = VECTOR + iovec.size;
const CONTROL = NAME + sockaddrStorage.size;
const DATA = CONTROL + 64;

/**
 * Receives up to `size` bytes of the next datagram, if there is one. The reply has the same limit.
 */
export function receiveAddressed(socket: number, size: number): AddressedDatagram | undefined {
  const { address, view, bytes } = new Scratch(DATA + size);
  const { at } = msghdr;
  writePointer(view, at.msg_name, address + NAME);
  view.setUint32(at.msg_namelen, sockaddrStorage.size, true);
  writePointer(view, at.msg_iov, address + VECTOR);
  view.setUint32(at.msg_iovlen, 1, true);
  writePointer(view, at.msg_control, address + CONTROL);
  view.setUint32(at.msg_controllen, DATA - CONTROL, true);
  writePointer(view, VECTOR + iovec.at.iov_base, address + DATA);
  view.setUint32(VECTOR + iovec.at.iov_len, size, true);
  const length = socketCalls().recvmsg(socket, address, 0);
  if (length < 0) return undefined;

  const info = CONTROL + cmsghdr.size;
  const local = info + inPktinfo.at.ipi_spec_dst;
  const ipv4 = view.getInt32(CONTROL + cmsghdr.at.cmsg_level, true) === IPPROTO_IP;
  return {
    bytes: bytes.slice(DATA, DATA + length),
    from: decodeSocketAddress(view, NAME),
    to: ipv4
      ? bytes.subarray(local, local + 4).join('.')
      : formatIpv6(view, info + in6Pktinfo.at.ipi6_addr),
    reply(answer) {
      // The `msghdr` is reused: its name addresses the sender, and its pktinfo sets our source.
      bytes.set(answer, DATA);
      view.setUint32(VECTOR + iovec.at.iov_len, answer.length, true);
      socketCalls().sendmsg(socket, address, 0);
    },
  };
}
