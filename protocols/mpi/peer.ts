import type { DatError } from '../../dat/index.js';
import { Pending } from '../../runtime/pending.js';
import { Inbound, type PostOffice } from './inbound.js';
import { Outbound, type Wire } from './outbound.js';

/** A rank that this one has had to do with. */
export class Peer {
  readonly outbound: Outbound;
  readonly inbound: Inbound;
  /** Whether this rank has set out to connect to it. */
  isDialled = false;
  private readonly connection = new Pending<void>(false);

  constructor(
    readonly rank: number,
    office: PostOffice,
  ) {
    this.outbound = new Outbound(rank);
    this.inbound = new Inbound(rank, this.outbound, office);
  }

  get isConnected(): boolean {
    return this.connection.isSettled;
  }

  connect(wire: Wire): void {
    this.connection.resolve();
    this.outbound.connect(wire);
  }

  /** Resolves when all that has begun, in either direction, has ended one way or another. */
  async drained(): Promise<void> {
    const calls = [...this.outbound.unfinished(), ...this.inbound.unfinished()];
    await Promise.allSettled([this.connection.wanted(), ...calls.map(({ promise }) => promise)]);
  }

  /** The sends, and the receives that have been matched, whose arrays lie in this buffer. */
  callsUsing(buffer: ArrayBufferLike): Promise<unknown>[] {
    const sends = this.outbound.unfinished().filter(({ body }) => body.buffer === buffer);
    const receives = this.inbound.unfinished().filter(({ into }) => into?.buffer === buffer);
    return [...sends, ...receives].map(({ promise }) => promise);
  }

  close(error: DatError): void {
    this.connection.rejectHandled(error);
    this.outbound.close(error);
    this.inbound.close(error);
  }
}
