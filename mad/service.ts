/** The server side of a management class: one agent on each port of a device. */
import { inspect, type InspectOptions } from 'node:util';
import { finalize, type Observable, throwError } from 'rxjs';
import { Umad } from '../ffi/rdma/umad.js';
import { EventQueue } from '../runtime/event-queue.js';
import { LoopRef } from '../runtime/loop-ref.js';
import { handlePeerError } from '../runtime/peer-errors.js';
import { captureContext } from '../runtime/streams.js';
import { checkInteger, invalidParameter, readOptions } from '../support/arguments.js';
import { BySource } from '../support/by-source.js';
import { printState } from '../support/print-state.js';
import type { AgentFilter, PortAgents } from './agents.js';
import { checkClass, checkMethod } from './arguments.js';
import { incomingMad, type IncomingMad, type MadReply } from './incoming.js';

/**
 * A handler's result: a reply, `'consumed'` to send none, or `'declined'` to pass the request on.
 */
export type MadOutcome = MadReply | 'consumed' | 'declined';

export interface ServeOptions {
  readonly managementClass: number;
  /** The class version; 1 by default. */
  readonly classVersion?: number;
  /** The methods to receive; Get and Set by default. */
  readonly methods?: readonly number[];
  /**
   * Called first for each request. A request that the handler declines goes to `requests$` if that
   * has a subscriber, and is otherwise refused as not supported. If the handler throws, the request
   * is refused.
   */
  readonly handler?: (request: IncomingMad) => MadOutcome | Promise<MadOutcome>;
}

/** The most requests that may be with the handler or waiting for a subscriber. */
const MAX_HELD = 256;
/**
 * A sender with fewer held requests than this may exceed `MAX_HELD`, so that one sender cannot lock
 * out the others.
 */
const RESERVED_PER_SENDER = 4;
/** The limit on all held requests, including those that `RESERVED_PER_SENDER` admits. */
const MAX_HELD_WITH_RESERVE = 2 * MAX_HELD;

const senderOf = ({ port, from }: IncomingMad): string => `${port} ${from.gid ?? from.lid}`;

/**
 * Receives the requests of one class, as an agent from `umad_register` with a method mask does. It
 * keeps the process alive until it is closed or unreferenced.
 */
export class MadService {
  /**
   * The requests that no handler took, to `reply` to or `decline`. With no handler they queue until
   * someone subscribes. The stream completes when the service closes.
   */
  readonly requests$: Observable<IncomingMad>;
  private readonly handler: ServeOptions['handler'];
  private readonly registrations: (() => void)[] = [];
  private readonly loopRef = new LoopRef();
  /** The requests in the queue, and those that the handler is working on. */
  private readonly held = new BySource<IncomingMad>();
  private readonly queue = new EventQueue<IncomingMad>(this.loopRef, 'requests', (request) =>
    this.held.delete(request),
  );
  /**
   * How many `for await` loops are running. `queue.hasReader` misses a loop while its body runs.
   */
  private loopCount = 0;
  /** The async context of the call to `serve`, in which the handler runs. */
  private readonly context = captureContext();
  private closed = false;

  /** @internal */
  constructor(
    ports: readonly PortAgents[],
    options: ServeOptions,
    private readonly openServices: Set<MadService>,
  ) {
    options = readOptions('serve', options, [
      'managementClass',
      'classVersion',
      'methods',
      'handler',
    ]);
    const filter = checkServeOptions(options);
    this.handler = options.handler;
    this.requests$ = this.queue.observable.pipe(finalize(() => this.declineUnread()));
    this.loopRef.hold();
    try {
      for (const port of ports) this.registrations.push(this.register(port, filter));
    } catch (error) {
      this.close();
      throw error;
    }
  }

  get isOpen(): boolean {
    return !this.closed;
  }

  /**
   * Yields the requests of `requests$` one at a time, until the service closes. Leaving the loop
   * does not close the service.
   */
  async *[Symbol.asyncIterator](): AsyncIterator<IncomingMad, undefined> {
    this.loopCount++;
    try {
      yield* this.queue.iterate();
    } finally {
      this.loopCount--;
      this.declineUnread();
    }
  }

  /** Undoes `unref()`. */
  ref(): this {
    this.loopRef.ref();
    return this;
  }

  /** Lets the process end while the service is open, even if `requests$` or a loop waits on it. */
  unref(): this {
    this.loopRef.unref();
    return this;
  }

  /** Unregisters the agents, the last port's first. Requests that are still held get no reply. */
  close(): void {
    if (this.closed) return;
    this.closed = true;
    this.loopRef.release();
    for (const unregister of this.registrations.toReversed()) unregister();
    for (const request of this.queue.clear()) this.held.delete(request);
    this.queue.end();
    this.openServices.delete(this);
  }

  [Symbol.dispose](): void {
    this.close();
  }

  /** @internal */
  [inspect.custom](_depth: number, options: InspectOptions): string {
    const { isOpen } = this;
    return printState(this, { isOpen }, options);
  }

  private register(port: PortAgents, filter: AgentFilter): () => void {
    return port.serve(filter, (mad, packet, send) => {
      const request = incomingMad(mad, packet, port.info.number, (bytes) => {
        if (!this.closed) send(bytes);
      });
      const { handler } = this;
      if (!this.hasRoomFor(senderOf(request))) request.refuse(Umad.UMAD_STATUS_BUSY);
      else if (handler === undefined) this.enqueue(request);
      else this.context.runInAsyncScope(() => void this.handle(handler, request));
    });
  }

  private hasRoomFor(sender: string): boolean {
    const { held } = this;
    return (
      held.size < (held.count(sender) < RESERVED_PER_SENDER ? MAX_HELD_WITH_RESERVE : MAX_HELD)
    );
  }

  private async handle(
    handler: Required<ServeOptions>['handler'],
    request: IncomingMad,
  ): Promise<void> {
    this.held.add(senderOf(request), request);
    try {
      const outcome = await handler(request);
      this.held.delete(request);
      this.settle(request, outcome);
    } catch (error) {
      this.held.delete(request);
      request.decline();
      // A stream with no error handler sends the exception to RxJS's unhandled-error path.
      if (!handlePeerError(error)) throwError(() => error).subscribe();
    }
  }

  private settle(request: IncomingMad, outcome: MadOutcome): void {
    if (outcome === 'consumed') return;
    if (outcome === 'declined') {
      if (this.hasReader && !this.closed) this.enqueue(request);
      else request.decline();
    } else if (typeof outcome === 'object' && outcome !== null) request.reply(outcome);
    else throw invalidParameter("A handler's result", "a reply, 'consumed' or 'declined'", outcome);
  }

  private enqueue(request: IncomingMad): void {
    if (this.queue.push(request)) this.held.add(senderOf(request), request);
  }

  private get hasReader(): boolean {
    return this.queue.hasReader || this.loopCount > 0;
  }

  /** Once the last reader has gone, refuses the queued requests that the handler had declined. */
  private declineUnread(): void {
    if (this.handler === undefined || this.hasReader) return;
    for (const request of this.queue.clear()) {
      this.held.delete(request);
      request.decline();
    }
  }
}

function checkServeOptions(options: ServeOptions): AgentFilter {
  const { classVersion = 1, handler } = options;
  const methods: unknown = options.methods ?? [Umad.UMAD_METHOD_GET, Umad.UMAD_METHOD_SET];
  if (handler !== undefined && typeof handler !== 'function') {
    throw invalidParameter('handler', 'a function', handler);
  }
  if (!Array.isArray(methods) || methods.length === 0) {
    throw invalidParameter('methods', 'an array with at least one method', methods);
  }
  return {
    managementClass: checkClass(options.managementClass),
    classVersion: checkInteger('classVersion', classVersion, 0, 0xff),
    methods: Array.from(methods, checkMethod),
  };
}
