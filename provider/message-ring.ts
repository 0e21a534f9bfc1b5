/**
 * An optional part of the contract: a transport that a message layer writes and reads in place,
 * with no work requests. Its types are internal.
 */

/** @internal What `awaitRecord` returns if it did not find the record. */
export const enum NoRecord {
  none = -1,
  other = -2,
}

/**
 * @internal A reliable, ordered, two-way queue of records, each a 16-bit kind and a body. It runs
 * beside the queue pair's own queues, with no order between them. Records that have arrived can
 * still be read after the connection has ended.
 */
export interface MessageRing {
  /** The memory of the records of both directions. Bodies are 8-byte aligned. */
  readonly bytes: Uint8Array;
  readonly view: DataView;

  /** The producer index, in bytes. It wraps at 32 bits. */
  readonly sent: number;
  /** Returns the peer's consumer index. */
  peerTaken(): number;
  /** Returns whether a body of this length fits now. If not, `onReady` is called once it may. */
  fits(length: number): boolean;
  /**
   * Starts a record, and returns the offset of its body for the caller to fill, or -1 as for
   * `fits`. The peer sees it after the next `reserve` or `commit`.
   */
  reserve(kind: number, length: number): number;
  /** Publishes the reserved record, if there is one, and wakes the peer. */
  commit(): void;
  /**
   * Like `commit`, for a stream of records, which are published in batches. The peer may not see
   * this one until the next `commit`, or the engine's next turn.
   */
  commitLazily(): void;

  /** Polls for a record in a tight loop, for a few round trips. Returns whether there is one. */
  spin(): boolean;
  /**
   * Takes the next record, and returns the offset of its body, or -1 if there is none. It sets
   * `kind` and `length`. The body is valid until `acknowledge`. It throws if the record is invalid.
   */
  next(): number;
  /**
   * Like `spin`. If the record has this kind and length, it returns the offset of its body, and
   * otherwise a `NoRecord`. The record stays in the ring.
   */
  awaitRecord(kind: number, length: number): number;
  /** Takes the record that `awaitRecord` has just found. The next wait or poll acknowledges it. */
  skip(): void;
  /** Whether the ring was empty when last polled, so that one record is likely to be all there is. */
  readonly wasIdle: boolean;
  readonly kind: number;
  readonly length: number;
  /** Returns the room of the records that were taken to the peer. */
  acknowledge(): void;

  /** Frees the pages of the outgoing records. Returns `false` if the peer has not read them all. */
  trim(): boolean;
  /** Frees the memory, in a microtask. After this, no record can be reserved or taken. */
  close(): void;
}
