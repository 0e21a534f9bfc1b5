import { MAP_SIZE } from './congestion-map.js';
import { Violation } from './counters.js';
import {
  CONG_BITMAP,
  FRAGMENT_SIZE,
  hasGoodChecksum,
  Header,
  HEADER_SIZE,
  MAX_MESSAGE_SIZE,
} from './wire.js';

export interface Frame {
  readonly view: DataView;
  /** The first `length` bytes after the header. */
  payload(length: number): Uint8Array;
}

/**
 * Checks the frames of one link, and joins their fragments into messages. The fragments of a
 * message arrive in order, and only ack-only frames may come between them.
 */
export class Reassembler {
  /** The header of the first fragment of the latest message. */
  readonly first = new Header();
  /** The header of the latest frame, which has the acknowledgement and the credits. */
  latest = this.first;
  private readonly continuation = new Header();
  /** The buffer of the message that is being reassembled, if there is one. */
  private partial: Buffer | undefined = undefined;
  private filled = 0;

  /**
   * Takes a frame of `size` bytes, and returns the payload if that completes a message. A payload
   * of one fragment is a view of the frame; a longer one is a new buffer.
   */
  push(frame: Frame, size: number): Uint8Array | undefined {
    if (size < HEADER_SIZE) throw new Violation('badLengths', 'a frame had no header');
    if (!hasGoodChecksum(frame.view)) {
      throw new Violation('badChecksums', 'a header had a bad checksum');
    }
    const { partial } = this;
    const header = (this.latest = partial === undefined ? this.first : this.continuation);
    header.read(frame.view);
    const carried = size - HEADER_SIZE;
    // An ack-only frame.
    if (carried === 0 && header.sourcePort === 0 && header.destinationPort === 0) return undefined;
    if (partial !== undefined) return this.append(partial, frame, carried);

    const { length } = header;
    if (length > MAX_MESSAGE_SIZE || (header.flags === CONG_BITMAP && length !== MAP_SIZE)) {
      throw new Violation('badLengths', `a message claimed to have ${length} bytes`);
    }
    if (header.sequence >= Number.MAX_SAFE_INTEGER) {
      throw new Violation('badFragments', 'a sequence number was out of range');
    }
    checkCarried(carried, length);
    if (length <= FRAGMENT_SIZE) return frame.payload(length);
    this.partial = Buffer.allocUnsafeSlow(length);
    this.partial.set(frame.payload(carried));
    this.filled = carried;
    return undefined;
  }

  private append(partial: Buffer, frame: Frame, carried: number): Buffer | undefined {
    const { first, continuation } = this;
    if (
      continuation.sequence !== first.sequence ||
      continuation.length !== first.length ||
      continuation.sourcePort !== first.sourcePort ||
      continuation.destinationPort !== first.destinationPort
    ) {
      throw new Violation('badFragments', 'the fragments of a message did not match');
    }
    checkCarried(carried, partial.length - this.filled);
    partial.set(frame.payload(carried), this.filled);
    this.filled += carried;
    if (this.filled < partial.length) return undefined;
    this.partial = undefined;
    return partial;
  }
}

function checkCarried(carried: number, remaining: number): void {
  const expected = Math.min(remaining, FRAGMENT_SIZE);
  if (carried === expected) return;
  throw new Violation('badFragments', `a fragment had ${carried} bytes where ${expected} were due`);
}
