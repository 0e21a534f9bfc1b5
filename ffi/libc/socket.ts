/** Non-blocking stream sockets. Calls that move bytes return a count, or minus the errno. */
import { Errno, SystemError } from '../../support/system-error.js';
import { constants, int, pointer, struct, u32, u64 } from '../layout.js';
import { Scratch, writePointer } from '../memory/memory.js';
import { errno, lazyLibrary } from '../native.js';
import { closeDescriptor, own } from '../ownership.js';
import { checked } from './errno.js';
import { libc, SOCK_CLOEXEC } from './libc.js';
import {
  decodeSocketAddress,
  encodeSocketAddress,
  type IpAddress,
  sockaddrStorage,
} from './socket-address.js';
import { allowAddressReuse, allowIpv4 } from './socket-options.js';

export const socketCalls = lazyLibrary(null, {
  accept4: 'int accept4(int, uintptr_t, uintptr_t, int)',
  bind: 'int bind(int, void *, uint32_t)',
  connect: 'int connect(int, void *, uint32_t)',
  getpeername: 'int getpeername(int, void *, void *)',
  getsockname: 'int getsockname(int, void *, void *)',
  ioctl: 'int ioctl(int, unsigned long, void *)',
  listen: 'int listen(int, int)',
  recv: 'int recv(int, uintptr_t, size_t, int)',
  recvmsg: 'int recvmsg(int, uintptr_t, int)',
  send: 'int send(int, uintptr_t, size_t, int)',
  sendmsg: 'int sendmsg(int, uintptr_t, int)',
  shutdown: 'int shutdown(int, int)',
});

const C = constants({
  SOCK_STREAM: 1,
  SOCK_NONBLOCK: 0o4000,
  SHUT_WR: 1,
  MSG_PEEK: 0x2,
  MSG_TRUNC: 0x20,
  MSG_NOSIGNAL: 0x4000,
  SIOCOUTQNSD: 0x894b,
});

export const iovec = struct('struct iovec', { iov_base: pointer, iov_len: u64 });

export const msghdr = struct('struct msghdr', {
  msg_name: pointer,
  msg_namelen: u32,
  msg_iov: pointer,
  msg_iovlen: u64,
  msg_control: pointer,
  msg_controllen: u64,
  msg_flags: int,
});

export const cmsghdr = struct('struct cmsghdr', { cmsg_len: u64, cmsg_level: int, cmsg_type: int });

/** What a send or a receive returns if it could move no bytes yet. */
export const WOULD_BLOCK = -Errno.EAGAIN;

export const SOCKET_FLAGS = C.SOCK_NONBLOCK | SOCK_CLOEXEC;
export const { MSG_NOSIGNAL, MSG_TRUNC } = C;

/** Turns a call's -1 into minus its errno, and passes a count through. */
export const countOrErrno = (result: number): number => (result < 0 ? -errno() : result);

/** Opens a non-blocking socket and calls `prepare`. If that throws, the socket is closed. */
export function openSocket(
  family: number,
  type: number,
  prepare?: (socket: number) => void,
): number {
  const socket = checked('socket', libc().socket(family, type | SOCKET_FLAGS, 0));
  own('descriptor', socket);
  try {
    prepare?.(socket);
  } catch (error) {
    closeDescriptor(socket);
    throw error;
  }
  return socket;
}

export function openStreamSocket(family: number, prepare: (socket: number) => void): number {
  return openSocket(family, C.SOCK_STREAM, prepare);
}

/** Returns how many bytes in a TCP socket's send buffer have not been transmitted yet. */
export function unsentBytes(socket: number): number {
  const value = new Int32Array(1);
  socketCalls().ioctl(socket, C.SIOCOUTQNSD, value);
  return value[0];
}

export function bindSocket(socket: number, local: IpAddress): void {
  const { bytes } = encodeSocketAddress(local);
  checked('bind', socketCalls().bind(socket, bytes, bytes.length));
}

/** Binds and listens. The IPv6 wildcard takes IPv4 too. */
export function listenOn(socket: number, family: number, local: IpAddress, backlog: number): void {
  allowAddressReuse(socket);
  allowIpv4(socket, family);
  bindSocket(socket, local);
  checked('listen', socketCalls().listen(socket, backlog));
}

/** Returns the accepted socket, or minus the errno. */
export function acceptSocket(listener: number): number {
  const socket = countOrErrno(socketCalls().accept4(listener, 0, 0, SOCKET_FLAGS));
  if (socket >= 0) own('descriptor', socket);
  return socket;
}

/**
 * Starts connecting. Sends and receives return `WOULD_BLOCK` while the attempt is in progress, and
 * minus its errno if it fails.
 */
export function startConnect(socket: number, remote: IpAddress): void {
  const { bytes } = encodeSocketAddress(remote);
  const result = countOrErrno(socketCalls().connect(socket, bytes, bytes.length));
  if (result < 0 && result !== -Errno.EINPROGRESS) throw new SystemError('connect', result);
}

function nameOf(call: 'getsockname' | 'getpeername', socket: number): IpAddress {
  const name = new Uint8Array(sockaddrStorage.size);
  checked(call, socketCalls()[call](socket, name, Int32Array.of(name.length)));
  return decodeSocketAddress(new DataView(name.buffer));
}

export const localAddressOf = (socket: number): IpAddress => nameOf('getsockname', socket);
export const remoteAddressOf = (socket: number): IpAddress => nameOf('getpeername', socket);

export function shutdownOutput(socket: number): void {
  socketCalls().shutdown(socket, C.SHUT_WR);
}

/** Throws away what a TCP socket has received, without copying it. */
export function discardInput(socket: number): number {
  return countOrErrno(socketCalls().recv(socket, 0, 1 << 24, MSG_TRUNC));
}

/** Peeks at a TCP socket: returns 1 if there is input, 0 at end of stream, or minus the errno. */
export function peekInput(socket: number): number {
  return countOrErrno(socketCalls().recv(socket, 0, 1, C.MSG_PEEK | MSG_TRUNC));
}

export function sendFrom(socket: number, address: number, length: number): number {
  return countOrErrno(socketCalls().send(socket, address, length, MSG_NOSIGNAL));
}

export function receiveInto(socket: number, address: number, length: number): number {
  return countOrErrno(socketCalls().recv(socket, address, length, 0));
}

/** A `send` or `recv` on a fixed buffer. Returns a byte count, or minus the errno. */
export type Transfer = (socket: number, length: number) => number;

// An address is too large for a V8 small integer, so reading one from a field allocates a heap
// number each time. A variable in a closure is boxed only once, so the calls below keep their
// addresses in closures.

/** `sendFrom` for one address, allocating nothing. */
export function senderFrom(address: number): Transfer {
  const { send } = socketCalls();
  return (socket, length) => countOrErrno(send(socket, address, length, MSG_NOSIGNAL));
}

/** `receiveInto` for one address, allocating nothing. */
export function receiverInto(address: number): Transfer {
  const { recv } = socketCalls();
  return (socket, length) => countOrErrno(recv(socket, address, length, 0));
}

/**
 * An iovec array for `sendmsg` and `recvmsg`. The caller keeps its ranges valid during each call.
 */
export class IoVector {
  /** Calls `sendmsg` with the first `count` iovecs. */
  readonly send: (socket: number, count: number) => number;
  /** Calls `recvmsg` with the first `count` iovecs. */
  readonly receive: (socket: number, count: number) => number;
  private readonly view: DataView;

  constructor(capacity: number) {
    const { view, address } = new Scratch(msghdr.size + capacity * iovec.size);
    const { sendmsg, recvmsg } = socketCalls();
    writePointer(view, msghdr.at.msg_iov, address + msghdr.size);
    this.view = view;
    this.send = (socket, count) => {
      view.setInt32(msghdr.at.msg_iovlen, count, true);
      return countOrErrno(sendmsg(socket, address, MSG_NOSIGNAL));
    };
    this.receive = (socket, count) => {
      view.setInt32(msghdr.at.msg_iovlen, count, true);
      return countOrErrno(recvmsg(socket, address, 0));
    };
  }

  /**
   * Sets one iovec. The base and the offset are separate arguments, since passing their sum would
   * allocate a heap number unless V8 inlined this call.
   */
  set(index: number, base: { readonly address: number }, offset: number, length: number): void {
    const at = msghdr.size + index * iovec.size;
    const address = base.address + offset;
    this.view.setUint32(at + iovec.at.iov_base, address >>> 0, true);
    this.view.setUint32(at + iovec.at.iov_base + 4, address / 2 ** 32, true);
    this.view.setInt32(at + iovec.at.iov_len, length, true);
  }
}
