import type { DatError } from '../../dat/index.js';
import { Pending } from '../../runtime/pending.js';
import { Inbound, type InboundOwner } from './inbound.js';
import { Outbound, type Wire } from './outbound.js';

/** The point-to-point state for one rank of the world, which may be this rank itself. */
export class Peer {
  readonly outbound: Outbound;
  readonly inbound: Inbound;
  /** Whether this rank has started to connect to the peer. It stays set afterwards. */
  isConnecting = false;
  /** Resolves when the pair has its session. */
  readonly connection = new Pending<void>(false);

  constructor(
    readonly rank: number,
    owner: InboundOwner,
  ) {
    this.outbound = new Outbound(rank);
    this.inbound = new Inbound(rank, this.outbound, owner);
  }

  get isConnected(): boolean {
    return this.connection.isSettled;
  }

  connect(wire: Wire): void {
    this.connection.resolve();
    this.inbound.credit = wire.credit;
    this.outbound.connect(wire);
  }

  /** Resolves when the connection attempt, the sends and the matched receives have all settled. */
  async drained(): Promise<void> {
    const calls = [
      ...this.outbound.unfinished(),
      ...this.inbound.unfinished().map(({ pending }) => pending),
    ];
    await Promise.allSettled([this.connection.wanted(), ...calls.map(({ promise }) => promise)]);
  }

  /** Returns the promises of the unfinished sends and matched receives that use this buffer. */
  callsUsing(buffer: ArrayBufferLike): Promise<unknown>[] {
    const sends = this.outbound.unfinished().filter(({ body }) => body.buffer === buffer);
    const receives = this.inbound.unfinished().filter(({ into }) => into?.buffer === buffer);
    return [...sends, ...receives.map(({ pending }) => pending)].map(({ promise }) => promise);
  }

  close(error: DatError): void {
    this.connection.rejectHandled(error);
    this.outbound.close(error);
    this.inbound.close(error);
  }
}
