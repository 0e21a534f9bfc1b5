/** Asks sock_diag, as `ss` does, about a TCP socket that the kernel owns and that has no descriptor. */
import { array, constants, struct, u16, u32, u8 } from '../layout.js';
import { Scratch } from '../memory/memory.js';
import { closeDescriptor, own } from '../ownership.js';
import { AF_INET, libc, SOCK_DGRAM } from './libc.js';
import { encodeGid, familyOf, type IpAddress } from './socket-address.js';
import { IPPROTO_TCP } from './socket-options.js';
import { receiveInto, sendFrom, SOCKET_FLAGS } from './socket.js';

const C = constants({
  AF_NETLINK: 16,
  NETLINK_SOCK_DIAG: 4,
  NLM_F_REQUEST: 1,
  SOCK_DIAG_BY_FAMILY: 20,
  TCP_ESTABLISHED: 1,
  INET_DIAG_NOCOOKIE: 0xffff_ffff,
});

const header = struct('struct nlmsghdr', {
  nlmsg_len: u32,
  nlmsg_type: u16,
  nlmsg_flags: u16,
  _sender: array(u32, 2),
});

const socketId = struct('struct inet_diag_sockid', {
  idiag_sport: u16,
  idiag_dport: u16,
  idiag_src: array(u32, 4),
  idiag_dst: array(u32, 4),
  idiag_if: u32,
  idiag_cookie: array(u32, 2),
});

const request = struct('struct inet_diag_req_v2', {
  sdiag_family: u8,
  sdiag_protocol: u8,
  _filters: array(u16, 3),
  id: socketId,
});

const reply = struct('struct inet_diag_msg', {
  idiag_family: u8,
  idiag_state: u8,
  _timer: u16,
  id: socketId,
  idiag_expires: u32,
  idiag_rqueue: u32,
  _others: array(u32, 3),
});

const REQUEST_SIZE = header.size + request.size;
const REPLY_SIZE = header.size + reply.size;

/** An IPv4 address is the last four bytes of its GID. */
const bytesOf = (address: string): Buffer =>
  encodeGid(address).subarray(familyOf(address) === AF_INET ? -4 : 0);

function writeRequest({ bytes, view }: Scratch, local: IpAddress, remote: IpAddress): void {
  const id = header.size + request.at.id;
  const [, scope = 0] = local.address.split('%');
  view.setUint32(header.at.nlmsg_len, REQUEST_SIZE, true);
  view.setUint16(header.at.nlmsg_type, C.SOCK_DIAG_BY_FAMILY, true);
  view.setUint16(header.at.nlmsg_flags, C.NLM_F_REQUEST, true);
  view.setUint8(header.size + request.at.sdiag_family, familyOf(local.address));
  view.setUint8(header.size + request.at.sdiag_protocol, IPPROTO_TCP);
  view.setUint16(id + socketId.at.idiag_sport, local.port);
  view.setUint16(id + socketId.at.idiag_dport, remote.port);
  bytes.set(bytesOf(local.address), id + socketId.at.idiag_src);
  bytes.set(bytesOf(remote.address), id + socketId.at.idiag_dst);
  view.setUint32(id + socketId.at.idiag_if, Number(scope), true);
  view.setUint32(id + socketId.at.idiag_cookie, C.INET_DIAG_NOCOOKIE, true);
  view.setUint32(id + socketId.at.idiag_cookie + 4, C.INET_DIAG_NOCOOKIE, true);
}

/**
 * Returns how many bytes wait in the receive queue of an established connection. Returns 0 if there
 * is no such connection, or the kernel cannot be asked. A scope in `local` must be numeric.
 */
export function unreadBytes(local: IpAddress, remote: IpAddress): number {
  const messages = new Scratch(REQUEST_SIZE + REPLY_SIZE);
  writeRequest(messages, local, remote);
  const socket = libc().socket(C.AF_NETLINK, SOCK_DGRAM | SOCKET_FLAGS, C.NETLINK_SOCK_DIAG);
  if (socket < 0) return 0;
  own('descriptor', socket);
  // The kernel queues its reply, or an error message, before `send` returns.
  sendFrom(socket, messages.address, REQUEST_SIZE);
  receiveInto(socket, messages.address + REQUEST_SIZE, REPLY_SIZE);
  closeDescriptor(socket);
  const view = new DataView(messages.bytes.buffer, REQUEST_SIZE);
  // With no such connection, the lookup can find the port's listener.
  const isFound =
    view.getUint16(header.at.nlmsg_type, true) === C.SOCK_DIAG_BY_FAMILY &&
    view.getUint8(header.size + reply.at.idiag_state) === C.TCP_ESTABLISHED;
  return isFound ? view.getUint32(header.size + reply.at.idiag_rqueue, true) : 0;
}
