/**
 * - `net`, `channel`: each message is in memory that the receiver may keep.
 * - `net-borrow`, `channel-borrow`: a message is valid only during its handler, which saves copies.
 * - `net-packed`: like `net`, but the sender copies a whole burst into one buffer for one write.
 * - `net-await`: like `net`, but each send is awaited, and the socket is corked for each tick.
 * - `channel-await`: like `channel`, with `await send()`, and `for await` or `await receive()`.
 * - `flat`: like `channel-await`, on a bare ring in shared memory. See flat.ts.
 * - `zeromq`: dealer sockets of zeromq.js, whose calls are all awaited.
 */
export type Kind =
  | 'net'
  | 'net-borrow'
  | 'net-packed'
  | 'channel'
  | 'channel-borrow'
  | 'channel-await'
  | 'net-await'
  | 'flat'
  | 'zeromq';

export interface Plan {
  readonly kind: Kind;
  /** For a peer, `shm` selects a Unix socket. */
  readonly link: 'shm' | 'tcp';
  readonly size: number;
  readonly isServer: boolean;
  readonly port: number;
  /** Whether the server answers each message. */
  readonly echoes: boolean;
  /** The first handler, since a message may be waiting by the time that the end is open. */
  readonly onMessage: (length: number, end: End) => void;
}

/** A connection that sends messages of the plan's size. */
export interface End {
  onMessage: (length: number) => void;
  sendOne(): void;
  /** Makes round trips in a loop that awaits. Without it, `onMessage` and `sendOne` make them. */
  pingPong?(trips: number): Promise<void>;
  /** Sends a burst, and waits under back-pressure. */
  sendMany(count: number): Promise<void>;
  /** Sends an empty message. */
  sendEndMarker(): void;
  close(): Promise<void>;
}

export const HOST = '127.0.0.1';
