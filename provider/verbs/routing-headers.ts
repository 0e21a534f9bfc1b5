/**
 * The two hidden segments of each UD receive. The first takes the 40-byte global routing header
 * (GRH) that the device puts ahead of each datagram. The last takes what does not fit the user's
 * memory, since otherwise one long datagram from anyone would fail the queue pair.
 *
 *     +--------------------+---------------------+----------------------------+
 *     | GRH, one per id    | the user's segments | overflow, one MTU, shared  |
 *     +--------------------+---------------------+----------------------------+
 */
import { formatIpv6 } from '../../ffi/libc/socket-address.js';
import { Pages } from '../../ffi/memory/memory.js';
import { Datagram, GRH_SIZE } from '../../ffi/rdma/verbs-datagrams.js';
import { ibvWc } from '../../ffi/rdma/verbs-structs.js';
import type { Domain } from '../contract.js';
import type { DatagramOptions, DatagramPeer } from '../datagrams.js';
import { SenderCache } from '../sender-cache.js';
import { Access, type Registration, type Span } from '../work.js';
import { SENDER_PATH_SIZE } from './destination.js';

/** Each receive has a segment for the routing header, and one for what does not fit. */
export const HIDDEN_SEGMENTS = 2;

/**
 * The offset of the IPv4 header in the GRH, on RoCE v2 over IPv4. The bytes before it are
 * undefined.
 */
const IPV4 = 20;
const IPV4_SOURCE = IPV4 + 12;
const IPV6_SOURCE = 8;

export class RoutingHeaders {
  readonly overflow: Span;
  private readonly pages: Pages;
  private readonly view: DataView;
  private readonly registration: Registration;
  /** The GRH segment of each receive, indexed by the receive's id and made on first use. */
  private readonly spans: Span[] = [];
  private readonly senders = new SenderCache();

  constructor(
    domain: Domain,
    private readonly options: DatagramOptions,
    maxSize: number,
  ) {
    const headers = options.maxReceives * GRH_SIZE;
    const length = headers + maxSize;
    const { address, bytes } = (this.pages = new Pages(length));
    try {
      const rights = { access: Access.localWrite, zeroBased: false };
      this.registration = domain.register({ address, bytes, length }, rights);
    } catch (error) {
      this.pages.release();
      throw error;
    }
    this.view = new DataView(bytes.buffer);
    this.overflow = this.span(headers, maxSize);
  }

  headerSpan(id: number): Span {
    return (this.spans[id] ??= this.span(id * GRH_SIZE, GRH_SIZE));
  }

  /** Returns the sender of receive `id`, whose `ibv_wc` is at byte `at` of `completions`. */
  senderOf(id: number, completions: DataView, at: number): DatagramPeer {
    const { view, senders } = this;
    const header = id * GRH_SIZE;
    const routed = (completions.getInt32(at + ibvWc.at.wc_flags, true) & Datagram.IBV_WC_GRH) !== 0;
    const ipv4 = routed && this.isIpv4(header);
    const source = header + (ipv4 ? IPV4_SOURCE : IPV6_SOURCE);
    const words = routed ? (ipv4 ? 1 : 4) : 0;
    const queuePair = completions.getInt32(at + ibvWc.at.src_qp, true);
    const lid = routed ? 0 : completions.getUint16(at + ibvWc.at.slid, true);
    for (let word = 0; word < 4; word++) {
      senders.key[word] = word < words ? view.getInt32(source + 4 * word) : 0;
    }
    senders.key[4] = queuePair;
    senders.key[5] = (words << 16) | lid;
    const known = senders.find();
    if (known !== undefined) return known;

    const { bytes } = this.pages;
    const path = new Uint8Array(SENDER_PATH_SIZE);
    path.set(new Uint8Array(completions.buffer, at, ibvWc.size));
    path.set(bytes.subarray(header, header + GRH_SIZE), ibvWc.size);
    let address = `lid:${lid}`;
    if (ipv4) address = bytes.subarray(source, source + 4).join('.');
    else if (routed) address = formatIpv6(view, source);
    return senders.add({ address, queuePair, qkey: this.options.qkey, path });
  }

  close(): void {
    this.registration.close();
    this.pages.release();
  }

  private span(offset: number, length: number): Span {
    const { registration } = this;
    return { registration, offset, length, address: registration.localAddress + offset, serial: 0 };
  }

  /**
   * Whether the GRH at offset `header` holds an IPv4 header. Either half of a GRH may look like an
   * IP header by chance; if both do, the IPv4 checksum decides.
   */
  private isIpv4(header: number): boolean {
    const { view } = this;
    if (view.getUint8(header) >> 4 !== 6) return true;
    if (view.getUint8(header + IPV4) !== 0x45) return false;
    let sum = 0;
    for (let at = IPV4; at < GRH_SIZE; at += 2) sum += view.getUint16(header + at);
    return sum % 0xffff === 0;
  }
}
