/**
 * The endpoint for this rank's one-sided (RMA) operations on one target rank. Operations start in
 * call order.
 */
import {
  DatError,
  type Endpoint,
  type LocalMemoryRegion,
  type ProtectionZone,
  type Segment,
} from '../../../dat/index.js';
import { type Coroutine, spawn } from '../../../runtime/coroutine.js';
import { Pending } from '../../../runtime/pending.js';
import { Fifo } from '../../../support/fifo.js';
import { connectEndpoint } from '../../common/connect-endpoint.js';
import { connectWithRetry } from '../connect-retry.js';

/**
 * The address of a rank's service point for windows, and the token that it requires as private
 * data.
 */
export interface ListenerAddress {
  readonly host: string;
  readonly port: number;
  readonly token: Uint8Array;
}

/**
 * Each operation in flight has a registered bounce buffer, for data that is quicker to copy than to
 * register.
 */
export const BOUNCE_BUFFER_SIZE = 4096;
const MAX_IN_FLIGHT = 16;

/**
 * Posts one put, get or atomic, and resolves with its result. It has `bounceBuffer` to itself until
 * it settles.
 */
export type Task<T> = (endpoint: Endpoint, bounceBuffer: Segment) => Promise<T>;

/** A task, from its call until it and all earlier ones have settled. */
interface Operation {
  readonly task: Task<unknown>;
  readonly outcome: Pending<unknown>;
  /** The `flush` calls that wait for this operation and all earlier ones. */
  readonly flushWaiters: (() => void)[];
}

export class RmaConnection {
  private endpoint: Endpoint | undefined = undefined;
  private readonly closing = new AbortController();
  private readonly region: LocalMemoryRegion;
  /** The free bounce buffers. There are none until the endpoint has connected. */
  private readonly bounceBuffers: Segment[] = [];
  /** The operations that wait for a bounce buffer. */
  private readonly waiting = new Fifo<Operation>();
  /** The oldest operation that has not settled and all later ones, in call order. */
  private readonly unfinished = new Fifo<Operation>();

  constructor(
    zone: ProtectionZone,
    rank: number,
    listener: ListenerAddress,
    private readonly typeOfService: number | undefined,
    private readonly onLost: (error: unknown) => void,
  ) {
    const region = (this.region = zone.allocate(MAX_IN_FLIGHT * BOUNCE_BUFFER_SIZE));
    spawn(
      connectWithRetry(rank, this.closing.signal, () => this.connect(zone, listener)),
    ).promise.then(() => {
      if (!region.isOpen) return;
      for (let i = 0; i < MAX_IN_FLIGHT; i++) {
        this.bounceBuffers.push(region.segment(i * BOUNCE_BUFFER_SIZE, BOUNCE_BUFFER_SIZE));
      }
      this.startQueued();
    }, onLost);
  }

  run<T>(task: Task<T>): Promise<T> {
    const operation = { task, outcome: new Pending<unknown>(), flushWaiters: [] };
    this.waiting.push(operation);
    this.unfinished.push(operation);
    this.startQueued();
    return operation.outcome.promise as Promise<T>;
  }

  /** Resolves when the operations called so far have succeeded or failed: MPI_Win_flush. */
  flush(): Promise<void> {
    const { unfinished } = this;
    if (unfinished.length === 0) return Promise.resolve();
    return new Promise((resolve) =>
      unfinished.at(unfinished.length - 1).flushWaiters.push(resolve),
    );
  }

  close(error: DatError): void {
    this.closing.abort();
    this.endpoint?.close();
    this.waiting.clear();
    for (const { outcome } of this.unfinished) outcome.rejectHandled(error);
    this.retire();
  }

  /** Frees the bounce buffers. The caller guarantees that no operation is in flight. */
  free(): void {
    this.region.close();
  }

  private *connect(zone: ProtectionZone, { host, port, token }: ListenerAddress): Coroutine<void> {
    const { signal } = this.closing;
    this.endpoint?.close();
    this.endpoint = zone.createEndpoint({
      maxRequests: 2 * MAX_IN_FLIGHT,
      maxReceives: 1,
      maxSegments: 1,
    });
    const parameters = { privateData: token, typeOfService: this.typeOfService };
    yield* connectEndpoint(this.endpoint, { host, port, signal, timeout: Infinity, ...parameters });
  }

  private startQueued(): void {
    while (this.waiting.length > 0 && this.bounceBuffers.length > 0) {
      void this.perform(this.waiting.shift(), this.bounceBuffers.pop() as Segment);
    }
  }

  private async perform({ task, outcome }: Operation, bounceBuffer: Segment): Promise<void> {
    try {
      outcome.resolve(await task(this.endpoint as Endpoint, bounceBuffer));
    } catch (error) {
      // A failed completion means that the connection is lost. The operation stays pending until
      // the job fails, so that its error names the rank that caused it.
      if (error instanceof DatError && error.status !== undefined) this.onLost(error);
      else outcome.reject(error as DatError);
    }
    this.bounceBuffers.push(bounceBuffer);
    this.retire();
    this.startQueued();
  }

  private retire(): void {
    const { unfinished } = this;
    while (unfinished.length > 0 && unfinished.at(0).outcome.isSettled) {
      for (const waiter of unfinished.shift().flushWaiters) waiter();
    }
  }
}
