import type { DatError } from '../channel/index.js';
import type { Connection } from './connection.js';
import type { Offeror } from './large-values.js';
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
export class StreamSender implements Sink, Offeror {
  readonly id: number;
  readonly source: Source;
  private isSendingLarge = false;
  /** What to report once the large item has left. */
  private afterLarge: (() => void) | undefined = undefined;

  constructor(
    private readonly connection: Connection,
    private readonly owner: StreamOwner,
    private credit: number,
    buffering: Buffering,
  ) {
    this.id = owner.id;
    this.source = new Source(this, buffering);
  }

  onCredit(items: number): void {
    this.credit = addCredit(this.credit, items);
    this.source.pump();
  }

  stop(): void {
    this.connection.blockedStreams.delete(this.source);
    this.source.stop();
  }

  wantsItem(): boolean {
    if (this.credit === 0 || this.isSendingLarge) return false;
    const { writer, blockedStreams } = this.connection;
    if (writer.isBlocked) blockedStreams.add(this.source);
    return !writer.isBlocked;
  }

  put(item: OutgoingValue): void {
    this.connection.sendValue(Kind.item, 0, 0, item, this);
    this.credit--;
    this.isSendingLarge = item.isLarge;
  }

  onSent(error?: DatError): void {
    this.isSendingLarge = false;
    if (error !== undefined) this.owner.onStreamError(error);
    else if (this.afterLarge !== undefined) this.afterLarge();
    else this.source.pump();
  }

  onSourceEnd(): void {
    if (this.isSendingLarge) this.afterLarge = () => this.owner.onStreamEnd();
    else this.owner.onStreamEnd();
  }

  onSourceError(error: unknown): void {
    if (this.isSendingLarge) this.afterLarge = () => this.owner.onStreamError(error);
    else this.owner.onStreamError(error);
  }
}
