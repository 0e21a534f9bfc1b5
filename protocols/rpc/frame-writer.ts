import type { Channel } from '../channel/index.js';
import { HEADER_SIZE, type Kind, setHeader } from './wire.js';

const control = new Uint8Array(HEADER_SIZE);

/**
 * Sends frames in order, and never fails: once the channel has ended they are dropped, and its reader
 * reports the end. Frames that find the peer's window full wait in the channel, within its
 * `maxBufferedAmount`.
 */
export class FrameWriter {
  /** Whether frames are waiting for the peer to read. New calls and items should then wait too. */
  isBlocked = false;
  private isOpen = true;

  constructor(
    private readonly channel: Channel,
    private readonly onDrain: () => void,
  ) {}

  /** The caller may reuse `frame` at once. */
  send(frame: Uint8Array): void {
    if (this.isOpen && (this.isBlocked || !this.trySend(frame))) this.sendLater(frame.slice());
  }

  /** Sends a frame that is only a header. */
  sendControl(kind: Kind, id: number, argument = 0, flags = 0): void {
    setHeader(control, kind, flags, id, argument);
    this.send(control);
  }

  /** Sends bytes with no copy of its own, and resolves when they may be reused. */
  sendChunk(bytes: Uint8Array): Promise<void> {
    return this.channel.send(bytes).catch(this.onFailure);
  }

  close(): void {
    this.isOpen = false;
  }

  private trySend(frame: Uint8Array): boolean {
    try {
      return this.channel.trySend(frame);
    } catch {
      return false;
    }
  }

  private sendLater(frame: Uint8Array): void {
    this.channel.send(frame).catch(this.onFailure);
    if (this.isBlocked) return;
    this.isBlocked = true;
    this.channel.flush().then(() => {
      this.isBlocked = !this.isOpen;
      if (this.isOpen) this.onDrain();
    }, this.onFailure);
  }

  /** After a lost message the peer could not follow the rest, so an open channel is broken. */
  private readonly onFailure = (): void => {
    this.isOpen = false;
    this.isBlocked = true;
    if (this.channel.isOpen) this.channel.abort();
  };
}
