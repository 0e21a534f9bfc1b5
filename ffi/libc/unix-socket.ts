/**
 * Non-blocking `SOCK_SEQPACKET` Unix sockets with abstract names, which the kernel releases when
 * the socket closes.
 */
import { Errno, SystemError } from '../../support/system-error.js';
import { array, constants, int, struct, u16, u32, u8 } from '../layout.js';
import { Scratch, writePointer } from '../memory/memory.js';
import { closeDescriptor, own } from '../ownership.js';
import { checked } from './errno.js';
import { libc, pollfd, POLLRDHUP, SOCK_DGRAM } from './libc.js';
import { SOL_SOCKET } from './socket-options.js';
import {
  cmsghdr,
  countOrErrno,
  iovec,
  MSG_NOSIGNAL,
  msghdr,
  openSocket,
  socketCalls,
  WOULD_BLOCK,
} from './socket.js';

const C = constants({
  AF_UNIX: 1,
  SOCK_SEQPACKET: 5,
  SO_PEERCRED: 17,
  SCM_RIGHTS: 1,
  MSG_CTRUNC: 0x8,
  MSG_CMSG_CLOEXEC: 0x40000000,
});

const sockaddrUn = struct('struct sockaddr_un', { sun_family: u16, sun_path: array(u8, 108) });
const ucred = struct('struct ucred', { pid: int, uid: u32, gid: u32 });

const MAX_DESCRIPTORS = 2;

function encodeName(name: string, address: Buffer = Buffer.alloc(sockaddrUn.size)): Uint8Array {
  address.writeUInt16LE(C.AF_UNIX, sockaddrUn.at.sun_family);
  // A leading NUL makes the name abstract.
  const start = sockaddrUn.at.sun_path + 1;
  return address.subarray(0, start + address.write(name, start));
}

function openAt(type: number, name: string, then?: (socket: number) => void): number {
  return openSocket(C.AF_UNIX, type, (socket) => {
    const address = encodeName(name);
    checked('bind', socketCalls().bind(socket, address, address.length));
    then?.(socket);
  });
}

/**
 * Returns a socket that holds `name` until it closes. It throws EADDRINUSE if the name is taken.
 */
export function claimName(name: string): number {
  return openAt(C.SOCK_SEQPACKET, name);
}

export function listenAtName(name: string, backlog: number): number {
  return openAt(C.SOCK_SEQPACKET, name, (socket) => {
    checked('listen', socketCalls().listen(socket, backlog));
  });
}

/**
 * Connects to the listener at `name` without waiting, and throws if its queue is full. If it is
 * absent, returns `undefined`: that is common, and an error costs far more than the calls.
 */
export function connectToName(name: string): number | undefined {
  const socket = openSocket(C.AF_UNIX, C.SOCK_SEQPACKET);
  const address = encodeName(name);
  const result = countOrErrno(socketCalls().connect(socket, address, address.length));
  if (result === 0) return socket;
  closeDescriptor(socket);
  if (result === -Errno.ECONNREFUSED) return undefined;
  throw new SystemError('connect', result);
}

/** Like `claimName`, but with a datagram socket, which a `MarkerProbe` can detect. */
export function claimMarker(name: string): number {
  return openAt(SOCK_DGRAM, name);
}

/**
 * Tests for markers, with one system call each. Connecting a datagram socket only looks the name
 * up: it can be repeated, and does not wake the name's owner.
 */
export class MarkerProbe {
  private readonly buffer = Buffer.alloc(sockaddrUn.size);
  private readonly socket = openSocket(C.AF_UNIX, SOCK_DGRAM);

  finds(name: string): boolean {
    const address = encodeName(name, this.buffer);
    return socketCalls().connect(this.socket, address, address.length) === 0;
  }

  close(): void {
    closeDescriptor(this.socket);
  }
}

/** Binds a connected socket to a name. Returns `false` if that fails, as when it is taken. */
export function takeName(socket: number, name: string): boolean {
  const address = encodeName(name);
  return socketCalls().bind(socket, address, address.length) === 0;
}

/** `SO_PEERCRED`. `pid` is 0 if the peer's process is not in our PID namespace. */
export function peerCredentials(socket: number): { pid: number; uid: number } {
  const { bytes, view } = new Scratch(ucred.size);
  const size = Int32Array.of(ucred.size);
  checked('getsockopt', libc().getsockopt(socket, SOL_SOCKET, C.SO_PEERCRED, bytes, size));
  return { pid: view.getInt32(ucred.at.pid, true), uid: view.getUint32(ucred.at.uid, true) };
}

/** Whether the other end has closed. It consumes no input, and unread input does not matter. */
export function peerHasClosed(socket: number): boolean {
  const { address, view } = new Scratch(pollfd.size);
  view.setInt32(pollfd.at.fd, socket, true);
  view.setUint16(pollfd.at.events, POLLRDHUP, true);
  libc().poll(address, 1, 0);
  return view.getUint16(pollfd.at.revents, true) !== 0;
}

/** One buffer for `sendmsg` or `recvmsg`: | msghdr | iovec | cmsghdr | descriptors | data | */
class MessageBuffer extends Scratch {
  static readonly control = msghdr.size + iovec.size;
  static readonly rights = MessageBuffer.control + cmsghdr.size;
  static readonly data = MessageBuffer.rights + MAX_DESCRIPTORS * int.size;

  constructor(length: number, controlLength: number) {
    super(MessageBuffer.data + length);
    const { view, address } = this;
    writePointer(view, msghdr.at.msg_iov, address + msghdr.size);
    view.setInt32(msghdr.at.msg_iovlen, 1, true);
    writePointer(view, msghdr.size + iovec.at.iov_base, address + MessageBuffer.data);
    view.setInt32(msghdr.size + iovec.at.iov_len, length, true);
    writePointer(view, msghdr.at.msg_control, address + MessageBuffer.control);
    view.setInt32(msghdr.at.msg_controllen, controlLength, true);
  }
}

export interface Packet {
  readonly bytes: Uint8Array;
  /**
   * At most two file descriptors, passed by `SCM_RIGHTS`. The receiver must close those that
   * arrive.
   */
  readonly descriptors: readonly number[];
}

export interface ReceivedPacket extends Packet {
  /** `MSG_CTRUNC`: the kernel dropped descriptors, as it does when we are at `RLIMIT_NOFILE`. */
  readonly lostDescriptors: boolean;
}

export function sendPacket(socket: number, { bytes, descriptors }: Packet): void {
  const controlLength = descriptors.length === 0 ? 0 : cmsghdr.size + descriptors.length * int.size;
  const message = new MessageBuffer(bytes.length, controlLength);
  const { view } = message;
  view.setInt32(MessageBuffer.control + cmsghdr.at.cmsg_len, controlLength, true);
  view.setInt32(MessageBuffer.control + cmsghdr.at.cmsg_level, SOL_SOCKET, true);
  view.setInt32(MessageBuffer.control + cmsghdr.at.cmsg_type, C.SCM_RIGHTS, true);
  descriptors.forEach((file, i) => view.setInt32(MessageBuffer.rights + i * int.size, file, true));
  message.bytes.set(bytes, MessageBuffer.data);
  checked('sendmsg', socketCalls().sendmsg(socket, message.address, MSG_NOSIGNAL));
}

/**
 * Returns the next packet, truncated to `maxLength`, or `undefined` if none is waiting. An empty
 * packet means that the peer has closed.
 */
export function receivePacket(socket: number, maxLength: number): ReceivedPacket | undefined {
  const message = new MessageBuffer(maxLength, MessageBuffer.data - MessageBuffer.control);
  const { view } = message;
  const length = countOrErrno(socketCalls().recvmsg(socket, message.address, C.MSG_CMSG_CLOEXEC));
  if (length === WOULD_BLOCK) return undefined;
  if (length < 0) throw new SystemError('recvmsg', length);
  const hasRights =
    view.getInt32(MessageBuffer.control + cmsghdr.at.cmsg_type, true) === C.SCM_RIGHTS;
  const used = view.getInt32(MessageBuffer.control + cmsghdr.at.cmsg_len, true) - cmsghdr.size;
  const descriptors = Array.from({ length: hasRights ? used / int.size : 0 }, (_, i) =>
    view.getInt32(MessageBuffer.rights + i * int.size, true),
  );
  for (const file of descriptors) own('descriptor', file);
  return {
    bytes: message.bytes.slice(MessageBuffer.data, MessageBuffer.data + length),
    descriptors,
    lostDescriptors: (view.getInt32(msghdr.at.msg_flags, true) & C.MSG_CTRUNC) !== 0,
  };
}

export function discardPacket({ descriptors }: Packet): void {
  descriptors.forEach(closeDescriptor);
}
