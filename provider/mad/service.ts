/** Agents that receive requests, one on each port of a device. */
import { Observable, type Subscriber, throwError } from 'rxjs';
import { Umad } from '../../ffi/umad.js';
import { checkInteger, checkOptions, invalidParameter } from '../arguments.js';
import type { Interest, PortAgents } from './agents.js';
import { checkClass, checkMethod } from './arguments.js';
import { type IncomingMad, incomingMad, type MadReply } from './incoming.js';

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
const NEVER = 2 ** 31 - 1;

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
  private readonly keepAlive: NodeJS.Timeout;
  private handling = 0;
  private closed = false;

  /** @internal */
  constructor(
    ports: readonly PortAgents[],
    options: ServeOptions,
    private readonly openServices: Set<MadService>,
  ) {
    const interest = checkServeOptions(options);
    this.handler = options.handler;
    this.requests$ = new Observable((subscriber) => {
      if (this.closed) subscriber.complete();
      this.subscribers.add(subscriber);
      queueMicrotask(() => this.deliver());
      return () => this.subscribers.delete(subscriber);
    });
    this.keepAlive = setInterval(() => undefined, NEVER);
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
    clearInterval(this.keepAlive);
    for (const unregister of this.registrations.toReversed()) unregister();
    this.backlog.length = 0;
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
      if (this.handling + this.backlog.length >= MAX_HELD) request.refuse(Umad.UMAD_STATUS_BUSY);
      else if (this.handler === undefined) this.publish(request);
      else void this.handle(this.handler, request);
    });
  }

  private async handle(
    handler: Required<ServeOptions>['handler'],
    request: IncomingMad,
  ): Promise<void> {
    this.handling++;
    try {
      this.settle(request, await handler(request));
    } catch (error) {
      request.decline();
      // RxJS reports it as it does a subscriber's exception.
      throwError(() => error).subscribe();
    } finally {
      this.handling--;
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
    this.backlog.push(request);
    this.deliver();
  }

  /** One at a time, so that an unsubscribe leaves the rest queued. */
  private deliver(): void {
    while (this.subscribers.size > 0) {
      const request = this.backlog.shift();
      if (request === undefined) return;
      for (const subscriber of [...this.subscribers]) subscriber.next(request);
    }
  }
}

function checkServeOptions(options: ServeOptions): Interest {
  checkOptions('serve', options, ['managementClass', 'classVersion', 'methods', 'handler']);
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
