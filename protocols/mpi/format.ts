/**
 * The wire format. Each channel message is a 16-byte little-endian head, and then the body.
 *
 *     0      1      2         4           8           12          16
 *     | kind | type | credit  |  context  |    tag    |   word    | body ...
 *
 * A short message that has credit is sent eagerly. Any other takes a rendezvous:
 *
 *     sender                      receiver
 *       |--- eager, body ----------->|
 *
 *       |--- rts, length ----------->|   request to send; it is matched like a message
 *       |<-- cts or decline, id -----|   clear to send, once a receive has matched
 *       |--- data or withdrawn ----->|
 *
 * An RTS does not carry its rendezvous id: both sides count them from 0.
 */

export const VERSION = 2;

/** Byte offsets in the head. */
export const enum Head {
  kind = 0,
  type = 1,
  /** Units of credit that the sender returns. */
  credit = 2,
  /** The receiver's context id, which selects its match table. */
  context = 4,
  tag = 8,
  /** A 32-bit argument, whose meaning is given under each `Kind`. */
  word = 12,
  size = 16,
}

export const Kind = {
  /** The first message of the side that connected: `tag` is the version, `word` its rank. */
  hello: 1,
  /** The replies to `hello`: the pair will use this channel, or the one in the other direction. */
  welcome: 2,
  crossed: 3,
  /** A whole message, which uses credit. */
  eager: 4,
  /** Request to send: a message of `word` bytes is waiting at the sender. */
  rts: 5,
  /**
   * The replies to the RTS whose id is `word`: clear to send, or the message will never be
   * received.
   */
  cts: 6,
  decline: 7,
  /**
   * The body for the oldest CTS that is still waiting for one. `word` is the rendezvous id + 1,
   * which the receiver checks, or 0 to skip the check.
   */
  data: 8,
  /** Only returns credit. */
  credit: 9,
  /** The sender is finalizing, and will send no further `eager` or `rts`. */
  goodbye: 10,
  /** Rank `word` has failed. The body is the description, in UTF-8. */
  failed: 11,
  /** In place of `data`: the sender's array has been detached, or has shrunk. */
  withdrawn: 12,
} as const;
export type Kind = number;

export const Limit = {
  /** The eager threshold: the longest body that is sent without a rendezvous. */
  eager: 16384,
  /**
   * The most eager data that one rank may have sent to another and not had received, in units of 64
   * bytes.
   */
  credit: 4096,
  /** The most unanswered RTS messages to one rank. Collectives may add one per communicator. */
  rendezvous: 1024,
  communicators: 4096,
  /** The longest body of `failed`. */
  description: 2048,
} as const;

/** The credit that an eager message uses: one unit for its envelope, and one for each 64 bytes. */
export const costOf = (length: number): number => 1 + ((length + 63) >> 6);

export function writeHead(
  head: DataView,
  kind: Kind,
  word: number,
  credit = 0,
  type = 0,
  context = 0,
  tag = 0,
): DataView {
  head.setInt32(Head.kind, kind | (type << 8) | (credit << 16), true);
  head.setInt32(Head.context, context, true);
  head.setInt32(Head.tag, tag, true);
  head.setInt32(Head.word, word, true);
  return head;
}

export const newHead = (): DataView => new DataView(new ArrayBuffer(Head.size));
