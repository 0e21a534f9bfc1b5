/** An endpoint's state machine. */
import { channel } from 'node:diagnostics_channel';
import { isIP } from 'node:net';
import {
  asapScheduler,
  defer,
  finalize,
  type Observable,
  observeOn,
  startWith,
  Subject,
} from 'rxjs';
import type { ConnectionEnd, ConnectionInfo, IncomingConnection } from '../provider/contract.js';
import type { ConnectionParameters, DialParameters } from '../provider/contract.js';
import type { DatError, EndReason } from '../provider/errors.js';
import type { Resolver } from '../provider/routes.js';
import { invalidState, NO_BYTES, show } from './arguments.js';
import { type ConnectionEvents, EndpointQueues } from './endpoint-queues.js';
import type { EndpointSetup } from './endpoint-setup.js';
import type { Endpoint } from './endpoint.js';
import { engine } from './engine.js';
import type { EstablishedEvent } from './events.js';
import { connectionError } from './failures.js';
import { describePeer, resolveHost, unknownHost } from './peer-names.js';
import { Pending, type WaitOptions } from './pending.js';

export type EndpointState =
  | 'unconnected'
  | 'reserved'
  | 'passive-connection-pending'
  | 'tentative-connection-pending'
  | 'active-connection-pending'
  | 'completion-pending'
  | 'connected'
  | 'disconnect-pending'
  | 'disconnected';

export const DEFAULT_CONNECT_TIMEOUT_MS = 30_000;

const stateChanged = channel('udapl:state');

export class Connection implements ConnectionEvents {
  readonly queues: EndpointQueues;
  state: EndpointState = 'unconnected';
  info: ConnectionInfo | undefined = undefined;
  /** Why it ended, unless that was an orderly disconnect. */
  error: DatError | undefined = undefined;
  /** Whether this side connected, so that the peer's port is a service point's. */
  dialed = false;
  ending = new Pending<EndReason>(false);

  private readonly changes = new Subject<EndpointState>();
  private attempt: Pending<EstablishedEvent> | undefined = undefined;
  private peer: string | undefined = undefined;
  /** The first cause of the end; teardown follows as soon as no provider is on the stack. */
  private cause: ConnectionEnd | undefined = undefined;

  constructor(
    private readonly endpoint: Endpoint,
    setup: EndpointSetup,
  ) {
    this.queues = new EndpointQueues(endpoint, setup, this);
  }

  /** Changes come in a microtask, so that a subscriber never runs in the middle of one. */
  states(): Observable<EndpointState> {
    return defer(() => {
      engine.hold();
      return this.changes.pipe(
        observeOn(asapScheduler),
        startWith(this.state),
        finalize(() => engine.release()),
      );
    });
  }

  moveTo(state: EndpointState): void {
    this.state = state;
    this.changes.next(state);
    if (!stateChanged.hasSubscribers) return;
    queueMicrotask(() => stateChanged.publish({ endpoint: this.endpoint, state }));
  }

  expect(call: string, ...states: EndpointState[]): void {
    this.endpoint.checkOpen();
    if (states.includes(this.state)) return;
    const hint = this.state === 'disconnected' ? '; reset it first' : '';
    const expected = states.map(show).join(' or ');
    throw invalidState(`${call} needs an endpoint that is ${expected}, not '${this.state}'${hint}`);
  }

  connect(
    target: { host: string; port: number },
    privateData: Uint8Array,
    parameters: DialParameters,
    options: WaitOptions,
    resolver?: Resolver,
  ): Promise<EstablishedEvent> {
    const { host, port } = target;
    const attempt = this.begin('active-connection-pending', describePeer(host, port), options);
    const start = (address: string): void => {
      if (this.attempt !== attempt) return;
      this.queues.queuePair?.connect({ address, port }, privateData, parameters, resolver);
    };
    if (isIP(host) !== 0) start(host);
    else {
      const { localAddress = this.endpoint.adapter.attributes.address } = parameters;
      resolveHost(host, localAddress).then(start, (cause: unknown) => {
        if (this.attempt === attempt) this.ended(unknownHost(cause));
      });
    }
    return attempt.promise;
  }

  accept(
    request: IncomingConnection,
    privateData: Uint8Array,
    parameters: ConnectionParameters,
    options: WaitOptions,
  ): Promise<EstablishedEvent> {
    const { address, port } = request.remote;
    const attempt = this.begin('completion-pending', describePeer(address, port), options);
    this.queues.queuePair?.accept(request, privateData, parameters);
    return attempt.promise;
  }

  private begin(
    state: EndpointState,
    peer: string,
    { timeout = DEFAULT_CONNECT_TIMEOUT_MS, signal }: WaitOptions,
  ): Pending<EstablishedEvent> {
    const attempt = (this.attempt = new Pending());
    this.peer = peer;
    this.dialed = state === 'active-connection-pending';
    attempt.limit(`Connecting with ${peer}`, { timeout, signal }, (error) => {
      if (error.code === 'DAT_ABORT') {
        this.failAttempt(error);
        this.endNow({ reason: 'disconnected', detail: 'the attempt was aborted' });
      } else this.endNow({ reason: 'timed-out', detail: `no answer came within ${timeout} ms` });
    });
    this.moveTo(state);
    // Receives held back by a cork must be in place before the peer can send.
    this.queues.queuePair?.submit();
    return attempt;
  }

  established(info: ConnectionInfo): void {
    const { endpoint, attempt } = this;
    if (attempt === undefined || this.cause !== undefined) return;
    this.attempt = undefined;
    this.info = info;
    this.moveTo('connected');
    endpoint.adapter.counts.established++;
    const event = { type: 'established', endpoint, privateData: info.privateData } as const;
    this.queues.setup.options.connection?.pushReserved(event);
    attempt.resolve(event);
    this.queues.releaseEarly();
  }

  /** Lets the requests finish, then closes in agreement with the peer. */
  disconnect(options: WaitOptions): Promise<EndReason> {
    const done = new Pending<EndReason>();
    void this.ending.promise.then((reason) => done.resolve(reason));
    if (this.state === 'disconnected') return done.promise;
    done.limit('The disconnect', options, (error) => {
      done.reject(error);
      this.endNow({ reason: 'disconnected', detail: 'this side gave up waiting for its requests' });
    });
    if (this.state === 'connected') {
      this.moveTo('disconnect-pending');
      this.queues.corks = 0;
      this.queues.queuePair?.submit();
      this.queues.whenDrained = true;
      if (this.queues.requests.outstanding === 0) this.drained();
    }
    return done.promise;
  }

  drained(): void {
    const { queuePair } = this.queues;
    this.queues.whenDrained = false;
    engine.defer(() => {
      if (this.cause === undefined && queuePair === this.queues.queuePair) queuePair?.disconnect();
    });
  }

  ended(end: ConnectionEnd): void {
    if (this.cause !== undefined) return;
    this.cause = end;
    engine.defer(() => {
      if (this.cause === end) this.endNow(end);
    });
  }

  /** Ends the connection before returning. An earlier cause, if there is one, stands. */
  endNow(end: ConnectionEnd): void {
    if (this.state === 'disconnected') return;
    const { endpoint } = this;
    const cause = this.asSeenFromState((this.cause ??= end));
    const { reason, privateData = NO_BYTES } = cause;
    const error = connectionError(cause, this.peer);
    const started = this.peer !== undefined;
    this.queues.close(error);
    this.error = reason === 'disconnected' ? undefined : error;
    this.failAttempt(error);
    this.moveTo('disconnected');
    if (started || reason !== 'disconnected') {
      endpoint.adapter.counts[counterOf(reason)]++;
      const event = { type: reason, endpoint, privateData, error: this.error };
      this.queues.setup.options.connection?.pushReserved(event);
    }
    if (reason === 'broken') endpoint.adapter.report({ type: 'endpoint-broken', endpoint, error });
    this.ending.resolve(reason);
  }

  /** The accepting side has one reason for whatever the network does to its attempt. */
  private asSeenFromState(end: ConnectionEnd): ConnectionEnd {
    const accepting = this.state === 'completion-pending';
    return accepting && end.reason !== 'disconnected' ? { ...end, reason: 'accept-error' } : end;
  }

  private failAttempt(error: DatError): void {
    const refused = this.state === 'active-connection-pending' && error.reason !== 'disconnected';
    if (refused) this.attempt?.reject(error);
    else this.attempt?.rejectHandled(error);
    this.attempt = undefined;
  }

  reset(): void {
    this.queues.reopen();
    this.info = this.error = this.cause = this.peer = undefined;
    this.ending = new Pending(false);
    this.moveTo('unconnected');
  }

  /** The endpoint has closed, so its state will never change again. */
  finish(): void {
    this.changes.complete();
  }
}

function counterOf(reason: EndReason): 'disconnected' | 'broken' | 'failedAttempts' {
  return reason === 'disconnected' || reason === 'broken' ? reason : 'failedAttempts';
}
