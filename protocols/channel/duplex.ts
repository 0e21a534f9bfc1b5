import { Duplex } from 'node:stream';
import { handlePeerError, markPeerError } from '../../runtime/peer-errors.js';
import type { Channel } from './channel.js';

/**
 * Caps the sends in flight for one `_writev`: a tiny `maxMessageSize` could split it into millions.
 */
const MAX_SENDS = 1024;

/** A channel as a stream of bytes. When both directions have ended, the channel closes. */
export class ChannelDuplex extends Duplex {
  private readonly messages: AsyncIterator<{ readonly data: Uint8Array }>;
  private wasRead = false;
  private wasWritten = false;
  private isDisposing = false;

  constructor(private readonly channel: Channel) {
    super({ allowHalfOpen: false });
    this.messages = channel[Symbol.asyncIterator]();
    // If the channel breaks and nobody reads the stream, report the error here. A reader gets it
    // from `_read` instead, after the messages that did arrive.
    void channel.closed.then(() => {
      if (channel.error && this.readableFlowing === null && !this.wasRead) {
        this.destroy(channel.error);
      }
    });
  }

  /**
   * Handles an `'error'` that the peer caused and that has no listener, so that it cannot end the
   * process.
   */
  override emit(event: string | symbol, ...values: unknown[]): boolean {
    const isUnhandled = event === 'error' && this.listenerCount('error') === 0;
    if (isUnhandled && this.isWriteAfterPeerEnd(values[0])) markPeerError(values[0]);
    return isUnhandled && handlePeerError(values[0]) ? false : super.emit(event, ...values);
  }

  override [Symbol.asyncDispose](): Promise<void> {
    this.isDisposing = true;
    return super[Symbol.asyncDispose]();
  }

  override _read(): void {
    this.wasRead = true;
    this.messages.next().then(
      (step) => {
        if (step.done) this.push(null);
        else if (step.value.data.length === 0) this._read();
        else this.push(step.value.data);
      },
      (error: unknown) => this.destroy(error as Error),
    );
  }

  override _writev(chunks: { chunk: Buffer }[], done: (error?: Error) => void): void {
    this.wasWritten = true;
    this.sendAll(chunks).then(() => done(), done);
  }

  override _final(done: (error?: Error) => void): void {
    // `end()` fails if the peer has closed in good order, which is no error for the stream.
    const finish = (error?: Error): void => done(this.channel.error && error);
    this.channel.end().then(() => done(), finish);
  }

  /**
   * Closes the channel if the stream finished, and otherwise aborts it, so that the peer cannot
   * mistake a truncated stream for a complete one.
   */
  override _destroy(error: Error | null, done: (error?: Error | null) => void): void {
    const isWhole = this.writableFinished || (this.readableEnded && !this.wasWritten);
    // Node destroys a stream with an AbortError when `for await` has read it to its end.
    if (isWhole && (error === null || error.name === 'AbortError')) {
      const { channel } = this;
      const closing = this.isDisposing ? channel[Symbol.asyncDispose]() : channel.close();
      closing.then(() => done(error), done);
    } else {
      this.channel.abort();
      done(error);
    }
  }

  private async sendAll(chunks: { chunk: Buffer }[]): Promise<void> {
    const limit = this.channel.maxMessageSize;
    const sends = [];
    for (const { chunk } of chunks) {
      for (let at = 0, { length } = chunk; at < length; at += limit) {
        sends.push(this.channel.send(chunk.subarray(at, at + limit)));
        if (sends.length === MAX_SENDS) await Promise.all(sends.splice(0));
      }
    }
    await Promise.all(sends);
  }

  /**
   * Whether this is a write-after-end error that the peer caused: it stopped sending, and without
   * `allowHalfOpen` Node then ended our writable side too.
   */
  private isWriteAfterPeerEnd(error: unknown): error is Error {
    const isLate = (error as { code?: unknown } | undefined)?.code === 'ERR_STREAM_WRITE_AFTER_END';
    return isLate && this.readableEnded && !this.allowHalfOpen;
  }
}
