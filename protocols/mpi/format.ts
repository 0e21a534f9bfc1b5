/**
 * The wire format. Each message of a session is a 16-byte little-endian head, and then the body.
 *
 *     0      1      2         4           8           12          16
 *     | kind | type | credit  |  context  |    tag    |   word    | body ...
 *
 * A short message that has credit is sent eagerly. Any other takes a rendezvous:
 *
 *     sender                      receiver
 *       |--- eager, body ----------->|
 *
 *       |--- rts, first piece ------>|   request to send; it is matched like a message
 *       |--- further pieces -------->|
 *       |<========= RDMA reads ======|   once a receive has matched
 *       |<-- fin or decline, id -----|
 *
 *       |--- rts, no piece --------->|   if the sender cannot expose the body
 *       |<-- cts or decline, id -----|   clear to send, once a receive has matched
 *       |--- data or withdrawn ----->|
 *
 * The first kind of rendezvous needs nothing of the sender after its call. In the second, a long
 * `data` moves by the session's rendezvous. An RTS does not carry its rendezvous id: both sides count
 * them from 0. Only `eager` messages use the session's credit, since only they are held.
 */

export const VERSION = 3;

/** The head's fields, as indexes of 32-bit words. */
export const enum Head {
  /** A `Kind`, a `Type`, and the bytes of credit that the sender returns. */
  code = 0,
  /** The receiver's context id, which selects its match table. */
  context = 1,
  tag = 2,
  /** An argument, whose meaning is given under each `Kind`. */
  word = 3,
  /** In bytes. */
  size = 16,
}

export const Kind = {
  /** The first message of the side that connected: `tag` is the version, `word` its rank. */
  hello: 1,
  /** The replies to `hello`: the pair will use this session, or the one in the other direction. */
  welcome: 2,
  crossed: 3,
  /** A whole message, which uses credit. */
  eager: 4,
  /** Request to send: a message of `word` bytes is waiting at the sender. A body is its first `piece`. */
  rts: 5,
  /**
   * The replies to the RTS whose id is `word`: clear to send, or the message will never be
   * received.
   */
  cts: 6,
  decline: 7,
  /** The body for the oldest CTS that is still waiting for one. `word` is the rendezvous id. */
  data: 8,
  /** The sender is finalizing, and will send no further `eager` or `rts`. */
  goodbye: 9,
  /** Rank `word` has failed. The body is the description, in UTF-8. */
  failed: 10,
  /** In place of `data`: the sender's array has been detached, or has shrunk. */
  withdrawn: 11,
  /** The body is an encoded `RemoteSegment`, with the next bytes of the latest RTS's message. */
  piece: 12,
  /** The receiver has read all the pieces of the RTS whose id is `word`. */
  fin: 13,
  /**
   * The sender wants its array back from the RTS whose id is `word`. Unless that has been answered, the
   * receiver forgets its pieces and replies `recalled`. It is then an RTS with no piece.
   */
  recall: 14,
  recalled: 15,
} as const;
export type Kind = number;

export const Limit = {
  /** The eager threshold: the longest body that is sent without a rendezvous. */
  eager: 16384,
  /**
   * The session's window: the most eager data that one rank may have sent to another and not had
   * received. A quarter of it must fit the head's 16 bits.
   */
  credit: 256 << 10,
  /** The most unanswered RTS messages to one rank. */
  rendezvous: 1024,
  /** How many more the collectives of one communicator may add. */
  collectiveRendezvous: 16,
  communicators: 4096,
  /** The most pieces of one message. */
  pieces: 16,
  /** The longest body of `failed`. */
  description: 2048,
} as const;

export const codeOf = (kind: Kind, type: number): number => kind | (type << 8);
export const kindOf = (code: number): Kind => code & 0xff;
export const typeIn = (code: number): number => (code >> 8) & 0xff;

/** Writes a head at the byte offset `at`. */
export function writeHead(
  words: Int32Array,
  at: number,
  code: number,
  context: number,
  tag: number,
  word: number,
): void {
  // `| 0` spares V8 a conversion through a double.
  const head = at >> 2;
  words[head + Head.code] = code | 0;
  words[head + Head.context] = context | 0;
  words[head + Head.tag] = tag | 0;
  words[head + Head.word] = word | 0;
}
