/**
 * What `udapl/mpi` uses of a channel besides its public calls. Nothing here checks its arguments.
 */
import type { Observable } from 'rxjs';
import { consume, type ConsumeOptions } from './consumer.js';
import type { Registration } from './memory.js';
import type { EagerHandler } from './reader.js';
import type { Session } from './session.js';

export class RawChannel {
  /** The send buffers, into which `reserve` returns offsets. */
  readonly view: DataView;
  /** `false` if the connection is faster when long messages are copied through staging buffers. */
  readonly sendsInPlace: boolean;

  constructor(private readonly session: Session) {
    this.view = session.packetWriter.block.view;
    this.sendsInPlace = session.endpoint.connection.info?.prefersStagedSends !== true;
  }

  /**
   * Returns the 8-byte aligned offset for an eager message, or -1 if it cannot be sent now. Write
   * the message there, and then call `commit`.
   */
  reserve(length: number): number {
    return this.session.outbox.reserve(length);
  }

  /** Sends the packet with the reserved message at once. */
  commit(): void {
    this.session.packetWriter.post();
  }

  /** Like `Channel.consume`, but `onEager` reads eager messages in place, with no allocation. */
  consume(
    onEager: EagerHandler,
    onRendezvous: () => void,
    options: ConsumeOptions,
  ): Observable<unknown> {
    return consume(this.session.inbox, onRendezvous, options, onEager);
  }

  /**
   * Like `Channel.register`, but with no remote access: a send from this memory is still copied.
   */
  registerSink(memory: ArrayBufferView): Registration {
    return this.session.memory.register(memory, false);
  }
}
