/**
 * - `net`, `channel`: each message is in memory that the receiver may keep.
 * - `net-borrow`, `channel-borrow`: a message is valid only during its handler, which saves copies.
 * - `net-packed`: like `net`, but the sender copies a whole burst into one buffer for one write.
 * - `channel-await`: like `channel`, with `await send()` and `for await`.
 */
export type Kind =
  'net' | 'net-borrow' | 'net-packed' | 'channel' | 'channel-borrow' | 'channel-await';

export interface Plan {
  readonly kind: Kind;
  readonly size: number;
  readonly isServer: boolean;
  readonly port: number;
  /** The first handler, since a message may be waiting by the time that the end is open. */
  readonly onMessage: (length: number, end: End) => void;
}

/** A connection that sends messages of the plan's size. */
export interface End {
  onMessage: (length: number) => void;
  sendOne(): void;
  /** Sends a burst, and waits under back-pressure. */
  sendMany(count: number): Promise<void>;
  /** Sends an empty message. */
  sendEndMarker(): void;
  close(): Promise<void>;
}

export const HOST = '127.0.0.1';
