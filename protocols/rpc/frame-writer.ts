import { handled } from '../../runtime/pending.js';
import { nextMicrotask } from '../../runtime/timers.js';
import { Fifo } from '../../support/fifo.js';
import { type Channel, DatError } from '../channel/index.js';
import { HEADER_SIZE, Kind, setHeader } from './wire.js';

/** About what a frame in the backlog takes besides its bytes. */
const FRAME_OVERHEAD = 256;

const control = new Uint8Array(HEADER_SIZE);

export interface WriterOwner {
  /** The backlog has emptied. */
  onDrain(): void;
  /** The backlog has passed its bound, or a message has been lost, so the connection must break. */
  onWriteError(error: unknown): void;
}

/**
 * Sends frames in order, and never throws: once the channel has ended they are dropped, and its reader
 * reports the end. Frames that find the peer's window full wait in a backlog, where they take a fifth of
 * the memory that a waiting `send` does.
 */
export class FrameWriter {
  /** Whether frames are waiting for the peer to read. New calls, items and chunks should then wait. */
  isBlocked = false;
  private readonly backlog = new Fifo<Uint8Array>();
  private backlogCost = 0;
  private isOpen = true;

  constructor(
    private readonly channel: Channel,
    private readonly maxBacklog: number,
    private readonly owner: WriterOwner,
  ) {}

  /** The caller may reuse `frame` at once. */
  send(frame: Uint8Array): void {
    if (this.isBlocked || !this.trySend(frame)) this.sendLater(frame);
  }

  /** Sends a frame that is only a header. */
  sendControl(kind: Kind, id: number, argument = 0, flags = 0): void {
    setHeader(control, kind, flags, id, argument);
    this.send(control);
  }

  /** Sends a Chunk, and resolves when its bytes may be reused. The writer must not be blocked. */
  async sendChunk(id: number, bytes: Uint8Array): Promise<void> {
    const { channel } = this;
    const header = new Uint8Array(HEADER_SIZE);
    setHeader(header, Kind.chunk, 0, id, bytes.length);
    try {
      await Promise.all([channel.send(header), channel.send(bytes)]);
    } catch (error) {
      this.stop();
      if (channel.isOpen) this.owner.onWriteError(error);
    }
  }

  /** Hands the backlog to the channel, for an orderly close to deliver. */
  close(): void {
    const { backlog, channel } = this;
    while (backlog.length > 0 && channel.isOpen) void handled(channel.send(backlog.shift()));
    this.stop();
  }

  private stop(): void {
    this.isOpen = false;
    this.isBlocked = true;
    this.backlog.clear();
  }

  private trySend(frame: Uint8Array): boolean {
    try {
      return this.channel.trySend(frame);
    } catch {
      this.stop();
      return false;
    }
  }

  private sendLater(frame: Uint8Array): void {
    if (!this.isOpen) return;
    this.backlog.push(frame.slice());
    this.backlogCost += frame.length + FRAME_OVERHEAD;
    if (this.backlogCost > this.maxBacklog && this.backlog.length > 1) this.overflow();
    else if (!this.isBlocked) void this.drain();
  }

  /** The owner is told later, since it may be in the middle of sending a call. */
  private overflow(): void {
    const message = `its waiting frames would pass maxBufferedAmount, ${this.maxBacklog}`;
    this.stop();
    nextMicrotask(() =>
      this.owner.onWriteError(new DatError('DAT_INSUFFICIENT_RESOURCES', message)),
    );
  }

  private async drain(): Promise<void> {
    const { backlog } = this;
    this.isBlocked = true;
    while (backlog.length > 0) {
      await this.channel.flush().catch(() => this.stop());
      while (backlog.length > 0 && this.trySend(backlog.at(0))) {
        this.backlogCost -= backlog.shift().length + FRAME_OVERHEAD;
      }
    }
    if (!this.isOpen) return;
    this.isBlocked = false;
    this.owner.onDrain();
  }
}
