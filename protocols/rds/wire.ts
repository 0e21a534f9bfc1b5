/**
 * Linux's `rds_header`. A frame is one send: this 48-byte header, then a fragment of up to 4096
 * bytes. Each frame of a message repeats the header, with the current acknowledgement and credits.
 * An ack-only frame has no fragment, and both ports 0. Fields are big-endian.
 *
 *      0  | sequence                                                      |
 *      8  | acknowledged sequence                                         |
 *     16  | length of the whole message   | source port   | dest. port    |
 *     24  | flags | credits | padding                     | checksum      |
 *     32  | extensions, 16 bytes: each is a type byte and then its value; |
 *     40  | type 0 ends the list                                          |
 */

export const HEADER_SIZE = 48;
export const FRAGMENT_SIZE = 4096;
export const MAX_MESSAGE_SIZE = 1 << 20;
/** The credits field is one byte. */
export const MAX_ADVERTISED_CREDITS = 255;

export const PING_PORT = 0;
/** No socket can bind this port, so a message sent there is acknowledged and discarded. */
export const DISCARD_PORT = 1;

/** The flags, as Linux's `RDS_FLAG_*`. The payload of a `CONG_BITMAP` message is a congestion map. */
export const CONG_BITMAP = 0x01;
export const ACK_REQUIRED = 0x02;
export const RETRANSMITTED = 0x04;

const SEQUENCE = 0;
const ACK = 8;
const LENGTH = 16;
const PORTS = 20;
const FLAGS = 24;
const CREDITS = 25;
const CHECKSUM = 30;
const EXTENSIONS = 32;

/**
 * The extension types: `RDS_EXTHDR_VERSION`, `RDS_EXTHDR_RDMA` and `RDS_EXTHDR_RDMA_DEST`. udapl
 * adds `cookieHigh`, for bits 64 to 95 of an RDMA cookie, and writes it last because Linux stops at
 * a type that it does not know.
 */
const Extension = { version: 1, rdmaKey: 2, cookie: 3, cookieHigh: 0x81 } as const;
const EXTENSION_SIZES = new Map<number, number>([
  [Extension.version, 4],
  [Extension.rdmaKey, 4],
  [Extension.cookie, 8],
  [Extension.cookieHigh, 4],
]);

const TWO_TO_32 = 2 ** 32;

/** The fields that are the same in every frame of a message. */
export interface MessageHeader {
  sequence: number;
  length: number;
  sourcePort: number;
  destinationPort: number;
  flags: number;
  /**
   * The RDMA cookie for the receiving application: an rkey in the low 32 bits, and an address
   * above.
   */
  cookie: bigint | undefined;
  /**
   * The rkey of the RDMA operation just before this message, by which a use-once region is closed.
   */
  rdmaKey: number | undefined;
}

export class Header implements MessageHeader {
  sequence = 0;
  length = 0;
  sourcePort = 0;
  destinationPort = 0;
  flags = 0;
  cookie: bigint | undefined = undefined;
  rdmaKey: number | undefined = undefined;
  ack = 0;
  credits = 0;

  read(view: DataView): void {
    this.sequence = getUint64(view, SEQUENCE);
    this.ack = getUint64(view, ACK);
    this.length = view.getUint32(LENGTH);
    this.sourcePort = view.getUint16(PORTS);
    this.destinationPort = view.getUint16(PORTS + 2);
    this.flags = view.getUint8(FLAGS);
    this.credits = view.getUint8(CREDITS);
    this.cookie = this.rdmaKey = undefined;
    if (view.getUint8(EXTENSIONS) !== 0) this.readExtensions(view);
  }

  private readExtensions(view: DataView): void {
    for (let at = EXTENSIONS; at < HEADER_SIZE;) {
      const type = view.getUint8(at++);
      const size = EXTENSION_SIZES.get(type);
      if (size === undefined || at + size > HEADER_SIZE) return;
      const word = view.getUint32(at);
      if (type === Extension.rdmaKey) this.rdmaKey = word;
      else if (type === Extension.cookie) {
        this.cookie = (BigInt(view.getUint32(at + 4)) << 32n) | BigInt(word);
      } else if (type === Extension.cookieHigh && this.cookie !== undefined) {
        this.cookie |= BigInt(word) << 64n;
      }
      at += size;
    }
  }
}

export function writeHeader(
  view: DataView,
  header: MessageHeader,
  ack: number,
  credits: number,
): void {
  setUint64(view, SEQUENCE, header.sequence);
  setUint64(view, ACK, ack);
  view.setInt32(LENGTH, header.length);
  view.setInt32(PORTS, (header.sourcePort << 16) | header.destinationPort);
  view.setInt32(FLAGS, (header.flags << 24) | (credits << 16));
  for (let at = FLAGS + 4; at < HEADER_SIZE; at += 4) view.setInt32(at, 0);
  if (header.cookie !== undefined || header.rdmaKey !== undefined) {
    writeExtensions(view, header);
  }
  view.setUint16(CHECKSUM, ~sum(view), true);
}

function writeExtensions(view: DataView, { cookie, rdmaKey = 0 }: MessageHeader): void {
  if (cookie === undefined) {
    view.setUint8(EXTENSIONS, Extension.rdmaKey);
    view.setUint32(EXTENSIONS + 1, rdmaKey);
    return;
  }
  const word = (index: bigint): number => Number(BigInt.asUintN(32, cookie >> (32n * index)));
  view.setUint8(EXTENSIONS, Extension.cookie);
  view.setUint32(EXTENSIONS + 1, word(0n));
  view.setUint32(EXTENSIONS + 5, word(1n));
  if (word(2n) === 0) return;
  view.setUint8(EXTENSIONS + 9, Extension.cookieHigh);
  view.setUint32(EXTENSIONS + 10, word(2n));
}

/** A checksum of 0 means that the sender computed none. */
export function hasGoodChecksum(view: DataView): boolean {
  return sum(view) === 0xffff || view.getUint16(CHECKSUM) === 0;
}

/** The ones' complement sum of RFC 1071, which is the same in either byte order. */
function sum(view: DataView): number {
  let total = 0;
  for (let at = 0; at < HEADER_SIZE; at += 4) {
    const word = view.getInt32(at, true);
    total += (word & 0xffff) + (word >>> 16);
  }
  total = (total & 0xffff) + (total >>> 16);
  return (total & 0xffff) + (total >>> 16);
}

/**
 * Reads 64 bits as a number. It is exact up to 2^53, which a correct peer's sequence never reaches.
 */
function getUint64(view: DataView, at: number): number {
  const high = view.getInt32(at);
  const low = view.getUint32(at + 4);
  return high === 0 ? low : (high >>> 0) * TWO_TO_32 + low;
}

function setUint64(view: DataView, at: number, value: number): void {
  view.setInt32(at, value < TWO_TO_32 ? 0 : value / TWO_TO_32);
  view.setInt32(at + 4, value | 0);
}
