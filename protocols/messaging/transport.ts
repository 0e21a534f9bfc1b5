/** What carries a session's frames: packets on its endpoint, or its provider's message ring. */
import type { BufferViews } from '../../support/buffer-views.js';

export interface FrameSink {
  /** A frame has arrived. Its body is valid only during the call. */
  onFrame(kind: number, block: BufferViews, at: number, length: number): void;
  /** The peer has finished reading this many rendezvous pieces. */
  onPiecesReturned(count: number): void;
}

/** Holds what the receiving side owes the peer, until there is room to send it. */
export interface CreditReporter {
  /** Bytes of credit for the next Credit frame to grant. */
  creditOwed: number;
  /** Sends what is owed, if there is room. Otherwise the owner calls it again when there is. */
  report(): void;
}

export interface Transport extends CreditReporter {
  /** The memory that `add` returns offsets into. */
  readonly block: BufferViews;
  /** How many rendezvous pieces have been read, and not reported to the peer. */
  piecesOwed: number;
  /** The bytes of messages that have been added, and not sent yet. */
  readonly unsentBytes: number;
  /** The packets or ring bytes, up to the last eager message, not yet known to have arrived. */
  readonly unconfirmed: number;

  /** Whether a frame with a body of this length could be added now. */
  fits(length: number): boolean;
  /**
   * Adds a frame. Returns the 8-byte aligned offset of its body, which the caller must fill before
   * any other call, or -1 if there is no room.
   */
  add(kind: number, length: number): number;
  /** Sends the frames that have been added. */
  post(): void;
  /** Like `post`, but it may wait a few microtasks for further frames, to send them together. */
  postSoon(): void;
  /** Resumes batching, once the last send that waited for room has been added. */
  resumeStreak(): void;

  /** Whether `spin` is worth a try: a message has been sent, and no frame has arrived since. */
  readonly expectsReply: boolean;
  /** Polls in a tight loop, for a few round trips. Returns whether there is a frame to `receive`. */
  spin(): boolean;
  /**
   * Like `spin`. If the frame is a message of this length, it returns the offset of its body, and
   * otherwise a `NoRecord`.
   */
  awaitMessage(length: number): number;
  /** Frees the frame that `awaitMessage` has just found. */
  skipMessage(): void;
  /**
   * Passes the ring's waiting frames to the sink; packets come by completions. Without `all` it may
   * leave some for the engine's next turn.
   */
  receive(all: boolean): void;
  /** Frees the pages of an idle transport. Returns `false` if some are still in use. */
  trim(): boolean;
  /** Frees everything. The caller guarantees that the endpoint is closed. */
  close(): void;
}
