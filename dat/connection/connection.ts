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
import type { ConnectionInfo, IncomingConnection } from '../../provider/contract.js';
import type { Resolver } from '../../provider/routes.js';
import { engine } from '../../runtime/engine.js';
import type { LoopRef } from '../../runtime/loop-ref.js';
import { Pending, type WaitOptions } from '../../runtime/pending.js';
import { absorbingPeerErrors, inSubscriberContext } from '../../runtime/streams.js';
import { nextMicrotask } from '../../runtime/timers.js';
import { invalidState, show } from '../../support/arguments.js';
import {
  type ConnectionEnd,
  connectionError,
  explainIfFull,
} from '../../support/connection-end.js';
import {
  type ConnectionParameters,
  DEFAULT_CONNECT_TIMEOUT_MS,
  type DialParameters,
} from '../../support/connection-options.js';
import type { DatError, EndReason } from '../../support/errors.js';
import { describePeer, resolveAddresses, unknownHost } from '../../support/host-names.js';
import { type ConnectionEvents, EndpointQueues } from '../endpoint/endpoint-queues.js';
import type { EndpointSetup } from '../endpoint/endpoint-setup.js';
import type { Endpoint } from '../endpoint/endpoint.js';
import type { EstablishedEvent } from '../events/events.js';
import { Dial } from './dial.js';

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

export interface Target {
  readonly host: string;
  readonly port: number;
  /** The addresses of a name that has been looked up already. `resolver` has a route to the first. */
  readonly addresses?: readonly string[];
  readonly resolver?: Resolver;
}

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
  /** While the addresses of a host name are being tried. */
  private dial: Dial | undefined = undefined;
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
  states(loopRef: LoopRef): Observable<EndpointState> {
    return defer(() => {
      const release = loopRef.holdForSubscriber();
      return this.changes.pipe(observeOn(asapScheduler), startWith(this.state), finalize(release));
    }).pipe(inSubscriberContext, absorbingPeerErrors);
  }

  moveTo(state: EndpointState): void {
    this.state = state;
    this.changes.next(state);
    if (!stateChanged.hasSubscribers) return;
    nextMicrotask(() => stateChanged.publish({ endpoint: this.endpoint, state }));
  }

  expect(call: string, ...states: EndpointState[]): void {
    this.endpoint.checkOpen();
    if (states.includes(this.state)) return;
    const hint = this.state === 'disconnected' ? '; reset it first' : '';
    const expected = states.map(show).join(' or ');
    throw invalidState(`${call} needs an endpoint that is ${expected}, not '${this.state}'${hint}`);
  }

  connect(
    target: Target,
    privateData: Uint8Array,
    parameters: DialParameters,
    options: WaitOptions,
  ): Promise<EstablishedEvent> {
    const { queues } = this;
    const { host, port } = target;
    const attempt = this.begin('active-connection-pending', describePeer(host, port), options);
    let isFirst = true;
    const dial = (address: string): void => {
      const resolver = isFirst ? target.resolver : undefined;
      try {
        if (!isFirst) queues.replaceQueuePair();
      } catch (cause) {
        this.endNow({ reason: 'unreachable', detail: (cause as Error).message, cause });
      }
      isFirst = false;
      queues.queuePair?.connect({ address, port }, privateData, parameters, resolver);
    };
    const isUnanswered = (): boolean => {
      // The thread may have been too busy to notice the answer.
      this.endpoint.adapter.turnDevice();
      const isCurrent = this.attempt === attempt && this.cause === undefined;
      return isCurrent && queues.queuePair?.isUnanswered === true;
    };
    const dialEach = (addresses: readonly string[]): void => {
      if (this.attempt !== attempt) return;
      this.dial = new Dial([...addresses], { dial, isUnanswered });
      this.dial.next();
    };
    if (isIP(host) !== 0) dial(host);
    else if (target.addresses !== undefined) dialEach(target.addresses);
    else {
      const { localAddress = this.endpoint.adapter.attributes.address } = parameters;
      resolveAddresses(host, localAddress).then(dialEach, (cause: unknown) => {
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
    const attempt = (this.attempt = Pending.watched());
    this.peer = peer;
    this.dialed = state === 'active-connection-pending';
    attempt.limit(`Connecting with ${peer}`, { timeout, signal }, (error) => {
      if (error.code === 'DAT_ABORT') {
        this.endAttempt()?.reject(error);
        this.endNow({ reason: 'disconnected', detail: 'the attempt was aborted' });
      } else {
        const end = { reason: 'timed-out', detail: `no answer came within ${timeout} ms` } as const;
        this.endNow(this.dial?.giveUp(end) ?? end);
      }
    });
    this.moveTo(state);
    // Receives held back by a cork must be in place before the peer can send.
    this.queues.queuePair?.submit();
    return attempt;
  }

  established(info: ConnectionInfo): void {
    const { endpoint, attempt } = this;
    if (attempt === undefined || this.cause !== undefined) return;
    this.endAttempt();
    this.info = info;
    this.moveTo('connected');
    endpoint.adapter.counts.established++;
    const privateData = Uint8Array.from(info.privateData);
    const event = { type: 'established', endpoint, privateData } as const;
    this.queues.setup.options.connection?.pushReserved(event);
    attempt.resolve(event);
    this.queues.releaseEarly();
  }

  /** Lets the requests finish, then closes in agreement with the peer. */
  disconnect(options: WaitOptions): Promise<EndReason> {
    const done = Pending.watched<EndReason>();
    const { ending } = this;
    void ending.promise.then((reason) => done.resolve(reason));
    if (this.state === 'disconnected') return done.promise;
    done.limit('The disconnect', options, (error) => {
      done.rejectExpired(error, () => {
        if (this.ending === ending) this.error ??= error;
      });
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
    const cause = (this.cause = explainIfFull(end));
    engine.defer(() => {
      if (this.cause !== cause || this.state === 'disconnected') return;
      const last = this.dial === undefined ? cause : this.dial.failed(cause);
      this.cause = last;
      if (last === undefined) this.dial?.next();
      else this.endNow(last);
    });
  }

  /** Returns what breaks the present connection, and no later one, with an error that nobody handled. */
  breaker(): (error: DatError) => void {
    const { ending } = this;
    return (error) => {
      if (this.ending !== ending || this.info === undefined) return;
      this.endNow({ reason: 'broken', detail: error.message, cause: error }, error);
    };
  }

  /** Ends the connection before returning. An earlier cause, if there is one, stands. */
  endNow(end: ConnectionEnd, unhandled?: DatError): void {
    if (this.state === 'disconnected') return;
    const { endpoint } = this;
    const cause = this.asSeenFromState((this.cause ??= end));
    const { reason, privateData = new Uint8Array(0) } = cause;
    const error = connectionError(cause, this.peer);
    const started = this.peer !== undefined;
    this.queues.close(error);
    this.error = unhandled ?? (reason === 'disconnected' ? undefined : error);
    // A connect that fails leaves no connection to take its error, so it is the caller's to handle.
    const isRefused = this.state === 'active-connection-pending' && reason !== 'disconnected';
    if (isRefused) this.endAttempt()?.reject(error);
    else this.endAttempt()?.rejectHandled(error);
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

  private endAttempt(): Pending<EstablishedEvent> | undefined {
    const { attempt } = this;
    this.dial?.stop();
    this.attempt = this.dial = undefined;
    return attempt;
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
