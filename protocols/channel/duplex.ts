import { Duplex } from 'node:stream';
import { handlePeerError, markPeerError } from '../../runtime/peer-errors.js';
import type { Channel } from './channel.js';

/** The most unfinished sends of one write. The peer's `maxMessageSize` can make each a single byte. */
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
    // A stream that is being read gets the error from `_read`, after the messages that did arrive.
    void channel.closed.then(() => {
      if (channel.error && this.readableFlowing === null && !this.wasRead) {
        this.destroy(channel.error);
      }
    });
  }

  /** A peer that breaks the channel must not end a process that has no listener for the error. */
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

  /** Aborts unless all was written, so that the peer cannot take a truncated stream for a whole one. */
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

  /** Whether this is Node's error for a write after the peer's end, which ended our writing too. */
  private isWriteAfterPeerEnd(error: unknown): error is Error {
    const isLate = (error as { code?: unknown } | undefined)?.code === 'ERR_STREAM_WRITE_AFTER_END';
    return isLate && this.readableEnded && !this.allowHalfOpen;
  }
}
