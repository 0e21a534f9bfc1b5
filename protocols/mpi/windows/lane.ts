/** This rank's one-sided operations on one other. They start in call order. */
import { DatError, type Endpoint, type ProtectionZone, type Segment } from '../../../dat/index.js';
import { Pending } from '../../../runtime/pending.js';
import { Fifo } from '../../../support/fifo.js';
import { persist } from '../patience.js';

/** Where a rank takes connections for its windows. */
export interface Door {
  readonly host: string;
  readonly port: number;
  readonly ticket: Uint8Array;
}

/** Each operation in flight has a slot of registered memory, for data that is quicker to copy. */
export const SLOT_SIZE = 4096;
const SLOTS = 16;

export type Task<T> = (endpoint: Endpoint, slot: Segment) => Promise<T>;

interface Operation {
  readonly task: Task<unknown>;
  readonly outcome: Pending<unknown>;
  /** Those that wait for it and all before it. */
  readonly followers: (() => void)[];
}

export class Lane {
  private endpoint: Endpoint | undefined = undefined;
  private readonly closing = new AbortController();
  /** Empty until it is connected. */
  private readonly slots: Segment[] = [];
  private readonly waiting = new Fifo<Operation>();
  /** In call order, from the oldest that has not ended. */
  private readonly unfinished = new Fifo<Operation>();

  constructor(
    zone: ProtectionZone,
    rank: number,
    door: Door,
    private readonly onLost: (error: unknown) => void,
  ) {
    const memory = zone.allocate(SLOTS * SLOT_SIZE);
    persist(rank, this.closing.signal, () => this.connect(zone, door)).then(() => {
      if (!memory.isOpen) return;
      for (let i = 0; i < SLOTS; i++) this.slots.push(memory.segment(i * SLOT_SIZE, SLOT_SIZE));
      this.pump();
    }, onLost);
  }

  run<T>(task: Task<T>): Promise<T> {
    const operation = { task, outcome: new Pending<unknown>(), followers: [] };
    this.waiting.push(operation);
    this.unfinished.push(operation);
    this.pump();
    return operation.outcome.promise as Promise<T>;
  }

  /** Resolves when the operations that have been called have ended, well or not. */
  idle(): Promise<void> {
    const { unfinished } = this;
    if (unfinished.length === 0) return Promise.resolve();
    return new Promise((resolve) => unfinished.at(unfinished.length - 1).followers.push(resolve));
  }

  close(error: DatError): void {
    this.closing.abort();
    this.endpoint?.close();
    this.waiting.clear();
    for (const { outcome } of this.unfinished) outcome.rejectHandled(error);
    this.retire();
  }

  private async connect(zone: ProtectionZone, { host, port, ticket }: Door): Promise<void> {
    const { signal } = this.closing;
    this.endpoint?.close();
    this.endpoint = zone.createEndpoint({ maxRequests: 2 * SLOTS, maxReceives: 1, maxSegments: 1 });
    await this.endpoint.connect({ host, port, privateData: ticket, signal, timeout: Infinity });
  }

  private pump(): void {
    while (this.waiting.length > 0 && this.slots.length > 0) {
      void this.perform(this.waiting.shift(), this.slots.pop() as Segment);
    }
  }

  private async perform({ task, outcome }: Operation, slot: Segment): Promise<void> {
    try {
      outcome.resolve(await task(this.endpoint as Endpoint, slot));
    } catch (error) {
      // The failure of the job will reject it, naming the rank that is to blame.
      if (error instanceof DatError && error.status !== undefined) this.onLost(error);
      else outcome.reject(error as DatError);
    }
    this.slots.push(slot);
    this.retire();
    this.pump();
  }

  private retire(): void {
    const { unfinished } = this;
    while (unfinished.length > 0 && unfinished.at(0).outcome.isSettled) {
      for (const follower of unfinished.shift().followers) follower();
    }
  }
}
