/** Agents that receive requests, one on each port of a device. */
import { Observable, type Subscriber, throwError } from 'rxjs';
import { Umad } from '../ffi/rdma/umad.js';
import { absorb } from '../runtime/peer-errors.js';
import { absorbingPeerErrors, captureContext, inSubscriberContext } from '../runtime/streams.js';
import { nextMicrotask, refThread, unrefThread } from '../runtime/timers.js';
import { checkInteger, invalidParameter, readOptions } from '../support/arguments.js';
import { BySource } from '../support/by-source.js';
import type { Interest, PortAgents } from './agents.js';
import { checkClass, checkMethod } from './arguments.js';
import { incomingMad, type IncomingMad, type MadReply } from './incoming.js';

/** A reply to send; or the request has been dealt with and gets none; or it is not for this handler. */
export type MadOutcome = MadReply | 'consumed' | 'declined';

export interface ServeOptions {
  readonly managementClass: number;
  /** 1 by default. */
  readonly classVersion?: number;
  /** Get and Set by default. */
  readonly methods?: readonly number[];
  /**
   * Sees each request first. What it declines goes to `requests$` while that is subscribed to, and
   * is otherwise refused as not supported. If it throws, the request is refused.
   */
  readonly handler?: (request: IncomingMad) => MadOutcome | Promise<MadOutcome>;
}

/** The most requests that may be with the handler or waiting for a subscriber. */
const MAX_HELD = 256;
/** Past that a sender may still have this many, so that one sender cannot lock out the others. */
const RESERVED_PER_SENDER = 4;
const MAX_HELD_WITH_RESERVE = 2 * MAX_HELD;

const senderOf = ({ port, from }: IncomingMad): string => `${port} ${from.gid ?? from.lid}`;

/** Receives the requests of one class. It keeps the process alive until it is closed. */
export class MadService {
  /**
   * The requests that no handler took, to `reply` to or `decline`. With no handler they queue until
   * someone subscribes. It completes when the service closes.
   */
  readonly requests$: Observable<IncomingMad>;
  private readonly handler: ServeOptions['handler'];
  private readonly registrations: (() => void)[] = [];
  private readonly subscribers = new Set<Subscriber<IncomingMad>>();
  private readonly backlog: IncomingMad[] = [];
  /** The requests in the backlog, and those with the handler. */
  private readonly held = new BySource<IncomingMad>();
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
    const interest = checkServeOptions(options);
    this.handler = options.handler;
    this.requests$ = new Observable<IncomingMad>((subscriber) => {
      if (this.closed) subscriber.complete();
      this.subscribers.add(subscriber);
      nextMicrotask(() => this.deliver());
      return () => this.subscribers.delete(subscriber);
    }).pipe(inSubscriberContext, absorbingPeerErrors);
    refThread();
    try {
      for (const port of ports) this.registrations.push(this.register(port, interest));
    } catch (error) {
      this.close();
      throw error;
    }
  }

  get isOpen(): boolean {
    return !this.closed;
  }

  /** Unregisters the agents, the last port's first. Requests that are still held get no reply. */
  close(): void {
    if (this.closed) return;
    this.closed = true;
    unrefThread();
    for (const unregister of this.registrations.toReversed()) unregister();
    for (const request of this.backlog.splice(0)) this.held.delete(request);
    this.openServices.delete(this);
    for (const subscriber of [...this.subscribers]) subscriber.complete();
  }

  [Symbol.dispose](): void {
    this.close();
  }

  private register(port: PortAgents, interest: Interest): () => void {
    return port.serve(interest, (mad, packet, send) => {
      const request = incomingMad(mad, packet, port.info.number, (bytes) => {
        if (!this.closed) send(bytes);
      });
      const { handler } = this;
      if (!this.hasRoomFor(senderOf(request))) request.refuse(Umad.UMAD_STATUS_BUSY);
      else if (handler === undefined) this.publish(request);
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
      // RxJS reports it as it does a subscriber's exception.
      if (!absorb(error)) throwError(() => error).subscribe();
    }
  }

  private settle(request: IncomingMad, outcome: MadOutcome): void {
    if (outcome === 'consumed') return;
    if (outcome === 'declined') {
      if (this.subscribers.size > 0) this.publish(request);
      else request.decline();
    } else if (typeof outcome === 'object' && outcome !== null) request.reply(outcome);
    else throw invalidParameter("A handler's result", "a reply, 'consumed' or 'declined'", outcome);
  }

  private publish(request: IncomingMad): void {
    this.held.add(senderOf(request), request);
    this.backlog.push(request);
    this.deliver();
  }

  /** One at a time, so that an unsubscribe leaves the rest queued. */
  private deliver(): void {
    while (this.subscribers.size > 0) {
      const request = this.backlog.shift();
      if (request === undefined) return;
      this.held.delete(request);
      for (const subscriber of [...this.subscribers]) subscriber.next(request);
    }
  }
}

function checkServeOptions(options: ServeOptions): Interest {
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
