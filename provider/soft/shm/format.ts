/** The layout of the memory that two peers share. docs/shared-memory.md describes it. */

/** Part of the listener's name, so that peers of different versions meet over TCP instead. */
export const VERSION = 1;

/**
 * Revisions of one version can connect. From revision 1 a reader checks after each copy that it was
 * still allowed, where before the owner waited for it.
 */
export const REVISION = 1;

/** Processors fetch cache lines in pairs, so words with different writers stay this far apart. */
const APART = 128 / 4;

/** What one side tells the other, as word indexes from the start of its board. */
export const enum Board {
  /** How many of the other side's requests, and responses, it has finished with. */
  requestsTaken = 0,
  responsesTaken = 1,
  /** 1 while it wants the doorbell. Whoever rings clears it. */
  asleep = APART,
  state = APART + 1,
  /** With `State.refused`: the request that it refused, and an index into `REFUSALS`. */
  refusedTicket = APART + 2,
  refusal = APART + 3,
  /** Whether it can read the other's process: a `Pulls`. */
  pulls = APART + 4,
  /** `REVISION`. The word before it was the nonce of revision 0, which so never reads our process. */
  revision = APART + 6,
  /** 1 once it has given up waiting for the other's write, and moved the memory. */
  evicted = APART + 7,
  /** A random word that the other reads through the kernel. It changes when this thread ends. */
  nonce = APART + 8,
  /** While it writes the other's memory: the directory slot plus 1. */
  inUse = 2 * APART,
  size = 3 * APART,
}

export const enum Pulls {
  unknown = 0,
  allowed = 1,
  forbidden = 2,
}

export const enum State {
  open = 0,
  closed = 1,
  broken = 2,
  refused = 3,
}

export const REFUSALS = ['remote-access', 'remote-responder'] as const;

/** A descriptor fills one cache line, so a small message crosses in a single transfer. */
export const enum Slot {
  /** Written last: the number of the descriptor in its lane, from 1. */
  ticket = 0,
  /** An `Opcode`, `Flag` bits and a `Carrier`. */
  code = 1,
  /** The length of the whole message, and of the piece of it that this descriptor carries. */
  total = 2,
  piece = 3,
  key = 4,
  addressLow = 5,
  addressHigh = 6,
  immediate = 7,
  /** The piece itself, its offset in the lane's data, a `Reference`, or an atomic's two operands. */
  body = 8,
  size = 16,
  /** In bytes, unlike the others. */
  inlineSize = 32,
}

/** Byte offsets, in a descriptor's body, of doubles. */
export const enum Reference {
  fileOffset = 0,
  fileLength = 8,
  offset = 16,
  address = 0,
}

export const enum Opcode {
  send = 1,
  write = 2,
  /** The immediate data of a write whose bytes have been placed already. */
  written = 3,
  read = 4,
  fetchAdd = 5,
  compareSwap = 6,
  response = 7,
  mask = 0xf,
}

export const enum Flag {
  solicited = 0x10,
  immediate = 0x20,
  invalidate = 0x40,
}

/** Where a piece's bytes are. */
export const enum Carrier {
  inline = 0,
  lane = 0x100,
  arena = 0x200,
  process = 0x300,
  mask = 0x300,
}

export interface LaneShape {
  /** Both are powers of two. */
  readonly slots: number;
  readonly dataSize: number;
}

/** Responses have their own lane, so that they pass a send which is waiting for a receive. */
export const REQUEST_LANE: LaneShape = { slots: 256, dataSize: 1 << 16 };
export const RESPONSE_LANE: LaneShape = { slots: 64, dataSize: 1 << 15 };

/** The most that is copied in one go, so that timers run and a revocation does not wait long. */
export const MAX_PIECE = 1 << 20;
