/** What `udapl/mpi` uses of a channel besides its public calls. Nothing here checks its arguments. */
import type { Observable } from 'rxjs';
import { consume, type ConsumeOptions } from './consumer.js';
import type { Registration } from './memory.js';
import type { EagerHandler } from './reader.js';
import type { Session } from './session.js';

export class RawChannel {
  /** The memory of outgoing packets. */
  readonly view: DataView;
  /** `false` if the connection is faster when long messages are copied through staging buffers. */
  readonly sendsInPlace: boolean;

  constructor(private readonly session: Session) {
    this.view = session.packetWriter.block.view;
    this.sendsInPlace = session.endpoint.connection.info?.prefersStagedSends !== true;
  }

  /** Where a small message goes, 8-byte aligned, or -1 if it cannot go now. Fill it, then `commit`. */
  reserve(length: number): number {
    return this.session.outbox.reserve(length);
  }

  /** Sends it at once. */
  commit(): void {
    this.session.packetWriter.post();
  }

  /** Like the channel's, but small messages go to `onEager` where they lie, and cost no allocation. */
  consume(
    onEager: EagerHandler,
    onRendezvous: () => void,
    options: ConsumeOptions,
  ): Observable<unknown> {
    return consume(this.session.inbox, onRendezvous, options, onEager);
  }

  /** Like the channel's `register`, but what is sent from this memory is still copied. */
  registerSink(memory: ArrayBufferView): Registration {
    return this.session.memory.register(memory, false);
  }
}
