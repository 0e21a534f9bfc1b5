/** What ranks say to each other, in channel messages. docs/mpi.md describes it. */

export const VERSION = 2;

/** Byte offsets in the head of every message. Numbers are little-endian. */
export const enum Head {
  kind = 0,
  type = 1,
  /** Units of credit that the sender gives back. */
  credit = 2,
  /** The receiver's number for the mailbox. */
  context = 4,
  tag = 8,
  /** Its meaning goes with the kind. */
  word = 12,
  size = 16,
}

export const Kind = {
  /** The first message of the side that connected: `tag` is the version, `word` its rank. */
  hello: 1,
  /** The answers to it: this is the pair's connection, or the other one is. */
  welcome: 2,
  crossed: 3,
  /** A whole message, paid for with credit. */
  eager: 4,
  /** A message of `word` bytes is waiting at the sender. Offers are numbered from 0. */
  offer: 5,
  /** The answers to offer number `word`. */
  accept: 6,
  decline: 7,
  /** The body for the oldest accept that has not had one. `word` is its offer's number + 1, or 0. */
  data: 8,
  credit: 9,
  /** The sender is finalizing, and has no more messages or offers. */
  goodbye: 10,
  /** Rank `word` has failed; the body says how, in UTF-8. */
  failed: 11,
  /** In place of `data`: the sender's array has been detached, or has shrunk. */
  withdrawn: 12,
} as const;
export type Kind = number;

export const Limit = {
  /** The longest body that is sent before it has been asked for. */
  eager: 16384,
  /** What one rank may have unreceived at another, in units of 64 bytes. */
  credit: 4096,
  /** Unanswered offers to one rank, besides those of collectives: one for each communicator. */
  offers: 1024,
  communicators: 4096,
  account: 2048,
} as const;

/** An empty message still takes room. */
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
