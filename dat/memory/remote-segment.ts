import {
  checkInteger,
  checkRange,
  checkUint64,
  invalidParameter,
  isGone,
  restOf,
  unboxed,
} from '../../support/arguments.js';

const ENCODED_SIZE = 16;
const MAX_UINT32 = 0xffff_ffff;
const TWO_TO_32 = 2 ** 32;

/**
 * A range of a peer's memory, with the key that grants access to it: `DAT_RMR_TRIPLET`, or the
 * `remote_addr` and `rkey` of an `ibv_send_wr` with a length.
 */
export class RemoteSegment {
  readonly length: number;
  /** @internal The address and the key are kept as signed 32-bit words, which V8 does not box. */
  readonly addressHigh: number;
  /** @internal */
  readonly addressLow: number;
  /** @internal */
  readonly keyWord: number;

  private constructor(high: number, low: number, length: number, key: number) {
    this.length = unboxed(length);
    this.addressHigh = high | 0;
    this.addressLow = low | 0;
    this.keyWord = key | 0;
  }

  /** Makes a remote segment from fields that the peer has sent in a format of your own. */
  static from(parts: { address: bigint | number; length: number; key: number }): RemoteSegment {
    const given = parts?.address;
    const address = checkUint64('address', given);
    if (given < 0) throw invalidParameter('address', 'at least 0', given);
    return new RemoteSegment(
      Number(address >> 32n),
      Number(address & 0xffff_ffffn),
      checkInteger('length', parts.length, 0, Number.MAX_SAFE_INTEGER),
      checkInteger('key', parts.key, 0, MAX_UINT32),
    );
  }

  /** Decodes the 16 bytes that `encode` returns. Further bytes, such as padding, are ignored. */
  static decode(bytes: ArrayBufferView): RemoteSegment {
    if (!ArrayBuffer.isView(bytes) || isGone(bytes) || bytes.byteLength < ENCODED_SIZE) {
      throw invalidParameter('An encoded remote segment', `${ENCODED_SIZE} bytes long`, bytes);
    }
    const view = new DataView(bytes.buffer, bytes.byteOffset, ENCODED_SIZE);
    const [high, low, length, key] = [0, 4, 8, 12].map((offset) => view.getUint32(offset));
    return new RemoteSegment(high, low, length, key);
  }

  get address(): bigint {
    return (BigInt(this.addressHigh >>> 0) << 32n) | BigInt(this.addressLow >>> 0);
  }

  /** The verbs rkey, the iWARP STag, or DAT's RMR context. */
  get key(): number {
    return this.keyWord >>> 0;
  }

  /**
   * Returns 16 big-endian bytes, as C programs on DAT send them:
   *
   * ```text
   * 0          8         12     16
   * | address  | length  | key  |
   * ```
   */
  encode(): Uint8Array {
    checkInteger('The length of a remote segment to encode', this.length, 0, MAX_UINT32);
    const bytes = new Uint8Array(ENCODED_SIZE);
    const view = new DataView(bytes.buffer);
    view.setInt32(0, this.addressHigh);
    view.setInt32(4, this.addressLow);
    view.setUint32(8, this.length);
    view.setInt32(12, this.keyWord);
    return bytes;
  }

  /** A part of this segment, by default the rest of it. */
  slice(offset: number, length = restOf(this.length, offset)): RemoteSegment {
    checkRange(offset, length, this.length);
    const low = (this.addressLow >>> 0) + offset;
    const high = this.addressHigh + Math.floor(low / TWO_TO_32);
    return new RemoteSegment(high, low, length, this.keyWord);
  }
}
