/** The layout of the memory that two peers share. docs/shared-memory.md describes it. */

/**
 * The format's version. It is part of a listener's socket name, so that peers of different versions
 * connect over TCP instead.
 */
export const VERSION = 1;

/**
 * Revisions of one version interoperate. From revision 1 a reader checks after each copy that its
 * access was still valid; in revision 0 the owner waited for readers. Revision 2 adds the message
 * rings and `Slot.acknowledged`, and revision 3 adds `Batch`.
 */
export const REVISION = 3;

/**
 * Processors prefetch cache lines in pairs, so words with different writers are kept this many
 * words apart.
 */
const LINE_PAIR = 128 / 4;

/**
 * A control block, as word indexes. Each side writes its own and reads the peer's.
 *
 *     byte   0  | requestsTaken | responsesTaken | messagesTaken |
 *     byte 128  | asleep | state | failedTicket | remoteError | pulls | - | revision |
 *               | evicted | nonce | wantsRoom |
 *     byte 256  | inUse |
 */
export const enum Control {
  /** Consumer index: how many descriptors this side has consumed from the peer's request ring. */
  requestsTaken = 0,
  /** The same index for the peer's response ring. */
  responsesTaken = 1,
  /** The same index, in bytes, for the peer's message ring. */
  messagesTaken = 2,
  /** 1 while this side is armed and needs the doorbell. The peer clears it when it rings. */
  asleep = LINE_PAIR,
  /** This side's `State`. */
  state = LINE_PAIR + 1,
  /** With `State.requestFailed`: the `Slot.ticket` of the peer's request that failed. */
  failedTicket = LINE_PAIR + 2,
  /** With `State.requestFailed`: that request's status, as an index into `REMOTE_ERRORS`. */
  remoteError = LINE_PAIR + 3,
  /** A `Pulls` value: whether this side can read the peer's memory with `process_vm_readv`. */
  pulls = LINE_PAIR + 4,
  /**
   * Holds `REVISION`. The word before it held the nonce in revision 0. That word now stays 0, so
   * that a revision 0 peer never reads our process.
   */
  revision = LINE_PAIR + 6,
  /**
   * 1 once this side has given up waiting for the peer to finish a direct write. It then moves the
   * memory to new pages, and the write must fail.
   */
  evicted = LINE_PAIR + 7,
  /**
   * A random word that changes when this side's thread ends. The peer reads it along with each
   * `process_vm_readv`, to check that the memory was still ours.
   */
  nonce = LINE_PAIR + 8,
  /** 1 while this side waits for room in its message ring. Only then does freeing room wake it. */
  wantsRoom = LINE_PAIR + 9,
  /**
   * While this side writes to the peer's memory: the slot of the rkey in the peer's `Directory`,
   * plus 1. Otherwise 0.
   */
  inUse = 2 * LINE_PAIR,
  size = 3 * LINE_PAIR,
}

/** A *pull* is a copy out of the peer's process with `process_vm_readv` (cross-memory attach). */
export const enum Pulls {
  unknown = 0,
  allowed = 1,
  forbidden = 2,
}

export const enum State {
  open = 0,
  closed = 1,
  broken = 2,
  requestFailed = 3,
}

export const REMOTE_ERRORS = ['remote-access', 'remote-responder'] as const;

/**
 * A descriptor, which is one entry of a ring, as word indexes. It fills one cache line, so a small
 * message costs one cache miss.
 *
 *     0        4      8       12      16    20        28          32                  64
 *     | ticket | code | total | piece | key | address | immediate | body              |
 *
 * A long message is cut into *pieces*, with one descriptor for each.
 */
export const enum Slot {
  /**
   * The descriptor's sequence number in its ring, from 1. It is written last, which publishes the
   * descriptor.
   */
  ticket = 0,
  /** An `Opcode`, `Flag` bits and a `PayloadLocation`. */
  code = 1,
  /** The length of the whole message. */
  total = 2,
  /** The length of the piece that this descriptor carries. */
  piece = 3,
  key = 4,
  addressLow = 5,
  addressHigh = 6,
  immediate = 7,
  /**
   * In a send, in place of `immediate`: the sender's `Control.requestsTaken`. So a reply
   * acknowledges its request, with no second cache miss.
   */
  acknowledged = immediate,
  /**
   * The piece itself, its offset in the ring's data area, a `Reference`, or an atomic's two
   * operands.
   */
  body = 8,
  size = 16,
  /**
   * The longest piece that fits in `body`. It counts bytes, whereas the other members count words.
   */
  inlineSize = 32,
}

/**
 * The layout of a `Slot.body` that points into the sender's memory, as byte offsets of doubles. A
 * payload in the sender's arena uses the first three; one elsewhere in its process uses `address`.
 */
export const enum Reference {
  fileOffset = 0,
  fileLength = 8,
  offset = 16,
  address = 0,
}

export const enum Opcode {
  send = 1,
  write = 2,
  /** Carries only the immediate data of a write whose payload the requester has placed directly. */
  written = 3,
  read = 4,
  fetchAdd = 5,
  compareSwap = 6,
  response = 7,
  batch = 8,
  mask = 0xf,
}

export const enum Flag {
  solicited = 0x10,
  immediate = 0x20,
  invalidate = 0x40,
}

/**
 * Where a piece's bytes are: in the descriptor, the ring's data area, the sender's arena, or
 * elsewhere in the sender's process.
 */
export const enum PayloadLocation {
  inline = 0,
  ring = 0x100,
  arena = 0x200,
  process = 0x300,
  mask = 0x300,
}

/**
 * Short sends that wait together share one descriptor, so that several fit in a cache line. Its `total`
 * counts them, and its piece has a record for each, padded to 4 bytes:
 *
 *     0        4
 *     | length | payload |
 *
 * Each send still takes a ticket, and so completes or fails by itself. The descriptors of all but the first
 * are skipped, and are the consumer's to write.
 */
export const enum Batch {
  header = 4,
  /**
   * A skipped descriptor keeps an old ticket, which would match again once tickets have wrapped. So the
   * last two laps of this many tickets start no batch.
   */
  refreshInterval = 1 << 24,
}

export interface RingShape {
  /** The number of descriptors: a power of two. */
  readonly slots: number;
  /** The size of the data area in bytes: a power of two. */
  readonly dataSize: number;
}

/** Responses have their own ring, so that a send that waits for a receive does not block them. */
export const REQUEST_RING: RingShape = { slots: 256, dataSize: 1 << 16 };
export const RESPONSE_RING: RingShape = { slots: 64, dataSize: 1 << 15 };

/** The sizes of a message ring and its records, in bytes. See message-ring.ts. */
export const enum Records {
  header = 8,
  line = 64,
  size = 1 << 17,
  mask = size - 1,
  overrun = 20 << 10,
  span = size + overrun,
  maxBody = overrun - header,
}

/** The sizes, in bytes, from which a piece is passed by reference. */
export const enum ByReference {
  /** One copy by the receiver out of our arena then beats two through the ring. */
  arena = 1 << 11,
  /** A pull (`process_vm_readv`) also costs a system call. */
  process = 1 << 14,
}

/** The most bytes in one copy, so that timers run and a revocation does not wait long. */
export const MAX_PIECE = 1 << 20;
