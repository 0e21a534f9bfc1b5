/** One open port of libibumad, read from the event loop. */
import { lastError } from '../ffi/libc/errno.js';
import { libc } from '../ffi/libc/libc.js';
import { encodeGid, formatIpv6 } from '../ffi/libc/socket-address.js';
import { watchDescriptor, type Watcher } from '../ffi/libc/watch.js';
import { Scratch } from '../ffi/memory/memory.js';
import { disown, own } from '../ffi/ownership.js';
import { ibUserMad, umad, Umad } from '../ffi/rdma/umad.js';
import { Timer } from '../runtime/timers.js';
import { Errno, SystemError } from '../support/system-error.js';
import type { Address, DriverPort, Packet, PortListener } from './driver.js';

/**
 * The receive buffer's size, which fits an Omni-Path MAD. A datagram that did not fit would stay in
 * the kernel's queue, and block all those behind it.
 */
const MAX_DATAGRAM_SIZE = 2048;
/** The most datagrams read in one turn of the event loop. */
const BATCH = 64;
const HOP_LIMIT = 64;
const SIMULATOR_POLL_INTERVAL_MS = 1;

const { at } = ibUserMad;

export class UmadPort implements DriverPort {
  private readonly buffer = new Scratch(ibUserMad.size + MAX_DATAGRAM_SIZE);
  private readonly length = new Int32Array(1);
  private readonly watcher: Watcher;
  private closed = false;

  constructor(
    private readonly descriptor: number,
    private readonly listener: PortListener,
  ) {
    own('descriptor', descriptor);
    // Close on exec: a child process that inherited the descriptor would keep the agents
    // registered.
    const real = libc().fcntl(descriptor, Umad.F_SETFD, Umad.FD_CLOEXEC) === 0;
    if (real) {
      this.watcher = watchDescriptor(descriptor, () => this.read());
    } else {
      // The descriptors of ibsim, the fabric simulator, are fake, so the event loop cannot watch
      // them.
      const timer = Timer.every(SIMULATOR_POLL_INTERVAL_MS, () => this.read()).unref();
      this.watcher = { close: () => timer.cancel() };
    }
  }

  register(managementClass: number, classVersion: number, methods: readonly number[]): number {
    const mask = new Uint32Array(4);
    for (const method of methods) mask[method >> 5] |= 1 << (method & 31);
    const agent = umad().umad_register(this.descriptor, managementClass, classVersion, 0, mask);
    // On failure the result is always -EPERM; errno has the cause.
    if (agent < 0) throw lastError('umad_register');
    return agent;
  }

  unregister(agent: number): void {
    umad().umad_unregister(this.descriptor, agent);
  }

  send(agent: number, to: Address, datagram: Uint8Array, timeout: number): void {
    const { bytes, view } = this.buffer;
    bytes.fill(0, 0, ibUserMad.size).set(datagram, ibUserMad.size);
    view.setUint32(at['addr.qpn'], to.queuePair);
    view.setUint32(at['addr.qkey'], to.queuePair === 0 ? 0 : Umad.UMAD_QKEY);
    view.setUint16(at['addr.lid'], to.lid);
    view.setUint8(at['addr.sl'], to.serviceLevel ?? 0);
    view.setUint8(at['addr.path_bits'], to.pathBits ?? 0);
    view.setUint16(at['addr.pkey_index'], to.partitionIndex ?? 0, true);
    if (to.gid !== undefined) {
      view.setUint8(at['addr.grh_present'], 1);
      view.setUint8(at['addr.gid_index'], to.gidIndex ?? 0);
      view.setUint8(at['addr.hop_limit'], HOP_LIMIT);
      bytes.set(encodeGid(to.gid), at['addr.gid']);
    }
    // On failure the result is always -EIO; errno has the cause.
    if (umad().umad_send(this.descriptor, agent, bytes, datagram.length, timeout, 0) < 0) {
      throw lastError('umad_send');
    }
  }

  close(): void {
    if (this.closed) return;
    this.closed = true;
    this.watcher.close();
    disown('descriptor', this.descriptor);
    umad().umad_close_port(this.descriptor);
  }

  private read(): void {
    for (let count = 0; count < BATCH && !this.closed; count++) {
      this.length[0] = MAX_DATAGRAM_SIZE;
      const result = umad().umad_recv(this.descriptor, this.buffer.bytes, this.length, 0);
      if (result === -Errno.EAGAIN) return;
      if (result < 0) {
        this.listener.failed(new SystemError('umad_recv', result));
        return;
      }
      this.listener.received(this.packet());
    }
  }

  private packet(): Packet {
    const { bytes, view } = this.buffer;
    const routed = view.getUint8(at['addr.grh_present']) !== 0;
    return {
      timedOut: view.getUint32(at.status, true) !== 0,
      from: {
        lid: view.getUint16(at['addr.lid']),
        queuePair: view.getUint32(at['addr.qpn']),
        gid: routed ? formatIpv6(view, at['addr.gid']) : undefined,
        gidIndex: view.getUint8(at['addr.gid_index']),
        serviceLevel: view.getUint8(at['addr.sl']),
        pathBits: view.getUint8(at['addr.path_bits']),
        partitionIndex: view.getUint16(at['addr.pkey_index'], true),
      },
      bytes: bytes.slice(ibUserMad.size, ibUserMad.size + this.length[0]),
    };
  }
}
