/** A socket between rank 0 and what may be another rank. It never keeps the process alive. */
import type { Socket } from 'node:net';
import { Codec, type Frame, type FrameKind } from './format.js';
import type { Meeting } from './meeting.js';
import { isSameUser } from './same-user.js';

/** After this long in silence TCP starts to probe, which is how the loss of a host is noticed. */
const KEEP_ALIVE_MS = 20_000;

export interface Handler {
  onGreeting?(): void;
  /** If it throws, the connection ends with that error. */
  onFrame(frame: Frame): void;
  /** Called once, unless `close` is called first. `error` is `undefined` if the peer closed. */
  onEnd(error: Error | undefined): void;
}

export class Connection {
  readonly codec: Codec;
  private isOpen = true;

  constructor(
    readonly socket: Socket,
    private readonly meeting: Meeting,
    public handler: Handler,
  ) {
    this.codec = new Codec(meeting);
    socket.setNoDelay().setKeepAlive(true, KEEP_ALIVE_MS).unref();
    socket.on('data', (chunk: Buffer) => this.read(chunk));
    socket.on('error', (error) => this.end(error)).on('end', () => this.end(undefined));
  }

  /** With no secret anyone can make the frames, so the peer must be this user's. */
  isTrusted(): boolean {
    return this.meeting.secret !== undefined || isSameUser(this.socket);
  }

  greet(): void {
    this.socket.write(this.codec.greeting);
  }

  send(kind: FrameKind, rank: number, text = ''): void {
    if (this.isOpen) this.socket.write(this.codec.encode({ kind, rank, text }));
  }

  /** The kernel still delivers what it has been given, which includes any short frame. */
  close(): void {
    this.isOpen = false;
    this.socket.destroy();
  }

  private read(chunk: Buffer): void {
    try {
      for (const item of this.codec.decode(chunk)) {
        if (item === 'greeting') this.handler.onGreeting?.();
        else this.handler.onFrame(item);
        if (!this.isOpen) return;
      }
    } catch (error) {
      this.end(error as Error);
    }
  }

  private end(error: Error | undefined): void {
    if (!this.isOpen) return;
    this.close();
    this.handler.onEnd(error);
  }
}
