import type { DatError } from '../channel/index.js';
import type { Connection } from './connection.js';
import type { ValueOwner } from './large-values.js';
import { type Buffering, type Sink, Source } from './source.js';
import type { OutgoingValue } from './values.js';
import { addCredit, Kind } from './wire.js';

/** The call that a stream belongs to. It learns of the end once all the items have left. */
export interface StreamOwner {
  readonly id: number;
  onStreamEnd(): void;
  onStreamError(error: unknown): void;
}

/** Sends a source's items, one for each credit. A large item holds up the next. */
export class StreamSender implements Sink, ValueOwner {
  readonly source: Source;
  /** Set once the call has been sent. Until then an Observable's items are buffered. */
  private connection: Connection | undefined = undefined;
  /** Whether the call's frame, or a large item, has yet to leave. */
  private isHeld = true;
  /** Reports the source's end or error, which came while `isHeld` was set. */
  private ending: (() => void) | undefined = undefined;

  constructor(
    private readonly owner: StreamOwner,
    private credit: number,
    buffering: Buffering,
  ) {
    this.source = new Source(this, buffering);
  }

  get id(): number {
    return this.owner.id;
  }

  /** It runs no user code. The source is next pumped by its start, or by credit. */
  open(connection: Connection): void {
    this.connection = connection;
    this.isHeld = false;
    this.ending?.();
  }

  onCredit(items: number): void {
    this.credit = addCredit(this.credit, items);
    this.source.pump();
  }

  stop(): void {
    this.connection?.blockedSenders.delete(this.source);
    this.source.stop();
  }

  wantsItem(): boolean {
    if (this.credit === 0 || this.isHeld) return false;
    const { writer, blockedSenders } = this.connection as Connection;
    if (writer.isBlocked) blockedSenders.add(this.source);
    return !writer.isBlocked;
  }

  put(item: OutgoingValue): void {
    this.connection?.sendValue(Kind.item, 0, 0, item, this);
    this.credit--;
    this.isHeld = item.isLarge;
  }

  onSent(error?: DatError): void {
    this.isHeld = false;
    if (error !== undefined) this.owner.onStreamError(error);
    else if (this.ending !== undefined) this.ending();
    else this.source.pump();
  }

  onSourceEnd(): void {
    if (this.isHeld) this.ending = () => this.owner.onStreamEnd();
    else this.owner.onStreamEnd();
  }

  onSourceError(error: unknown): void {
    if (this.isHeld && this.connection) this.ending = () => this.owner.onStreamError(error);
    else this.owner.onStreamError(error);
  }
}
