/** An endpoint on which this rank is the origin of window operations. */
import {
  DatError,
  type Endpoint,
  type EndpointOptions,
  type ProtectionZone,
} from '../../../dat/index.js';
import { type Coroutine, launch } from '../../../runtime/coroutine.js';
import { Pending } from '../../../runtime/pending.js';
import { awaitConnection } from '../../common/await-connection.js';
import { connectWithRetry } from '../connect-retry.js';
import type { Job } from '../job.js';
import { TaskQueue } from './task-queue.js';

/** A rank's service point, and the private data that it requires. */
export interface Destination {
  readonly host: string;
  readonly port: number;
  readonly privateData: Uint8Array;
}

/** `depth` is how many tasks the endpoint's link may run at once. */
export const limitsFor = (depth: number): EndpointOptions => ({
  maxRequests: 2 * depth,
  maxReceives: 1,
  maxSegments: 1,
});

/** Runs up to `depth` tasks at once, in call order, once its endpoint is connected. */
export class RmaLink {
  /** Tasks may use it. It is replaced for each attempt to connect. */
  endpoint!: Endpoint;
  isConnected = false;
  private readonly tasks = new TaskQueue(0);
  private readonly closing = new AbortController();

  constructor(
    private readonly job: Job,
    readonly zone: ProtectionZone,
    /** The target's rank in the world. */
    readonly rank: number,
    private readonly depth: number,
  ) {}

  dial(destination: Destination, onConnected?: () => void): this {
    launch(
      connectWithRetry(this.rank, this.closing.signal, () => this.connect(destination)),
      () => {
        this.use(this.endpoint);
        onConnected?.();
      },
      (error) => this.lose(error),
    );
    return this;
  }

  /** Starts the tasks on an endpoint that is connected to the target. */
  use(endpoint: Endpoint): this {
    this.endpoint = endpoint;
    this.isConnected = true;
    this.tasks.addRoom(this.depth);
    return this;
  }

  *run<T>(task: Coroutine<T>): Coroutine<T> {
    try {
      return yield* this.tasks.run(task);
    } catch (error) {
      if (!(error instanceof DatError) || error.status === undefined) throw error;
      // A failed completion means that the connection is lost. The operation stays pending until
      // the job fails, so that its error names the rank that caused it.
      this.lose(error);
      yield new Pending<never>(false);
      throw error;
    }
  }

  close(): void {
    this.closing.abort();
    this.endpoint?.close();
  }

  private lose(error: unknown): void {
    this.job.unreachable(this, error);
  }

  private *connect(destination: Destination): Coroutine<void> {
    const { typeOfService } = this.job;
    this.endpoint?.close();
    this.endpoint = this.zone.createEndpoint(limitsFor(this.depth));
    const options = {
      ...destination,
      typeOfService,
      signal: this.closing.signal,
      timeout: Infinity,
    };
    yield* awaitConnection(this.endpoint, this.endpoint.connect(options));
  }
}
