/**
 * An endpoint's state machine, with DAT's states (`DAT_EP_STATE_*`).
 *
 *     unconnected
 *       |- connect() ------------> active-connection-pending --------------------------+
 *       |- accept() ---------------------------------------------+                     |
 *       |- listen({ endpoint }) -> reserved                      |                     |
 *       |                            | a request arrives         |                     |
 *       |                          passive-connection-pending ---+ accept()            |
 *       '- createEndpoints ------> tentative-connection-pending -+                     |
 *                                                                v                     v
 *                                                       completion-pending ------> connected
 *                   reset()                                           disconnect()     |
 *     unconnected <--------- disconnected <---- disconnect-pending <-------------------+
 *
 * `connectQueuePair()` takes the way of `connect()`, all within the call.
 * A failure, an abrupt disconnect or a close leads straight to `disconnected`.
 */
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
import type { ConnectionInfo, IncomingConnection, QueuePair } from '../../provider/contract.js';
import type { PathOptions, QueuePairAddress } from '../../provider/queue-pair-address.js';
import type { Resolver } from '../../provider/routes.js';
import { engine } from '../../runtime/engine.js';
import type { LoopRef } from '../../runtime/loop-ref.js';
import { Pending, type WaitOptions } from '../../runtime/pending.js';
import { handlingPeerErrors, inSubscriberContext } from '../../runtime/streams.js';
import { nextMicrotask } from '../../runtime/timers.js';
import { invalidState, show } from '../../support/arguments.js';
import {
  type ConnectionEnd,
  connectionError,
  explainIfFull,
  unreachableBecause,
} from '../../support/connection-end.js';
import {
  type ConnectionParameters,
  DEFAULT_CONNECT_TIMEOUT_MS,
  type DialParameters,
} from '../../support/connection-options.js';
import { DatError, type EndReason } from '../../support/errors.js';
import { describePeer, resolveAddresses, unknownHost } from '../../support/host-names.js';
import { type ConnectionEvents, EndpointQueues } from '../endpoint/endpoint-queues.js';
import type { EndpointSetup } from '../endpoint/endpoint-setup.js';
import type { Endpoint } from '../endpoint/endpoint.js';
import type { EstablishedEvent } from '../events/events.js';
import { AddressFallback } from './address-fallback.js';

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

/** The peer to connect to. */
export interface Target {
  readonly host: string;
  readonly port: number;
  /** The addresses of `host`, if a `Route` has looked them up. */
  readonly addresses?: readonly string[];
  /** The `Route`'s resolver, which has resolved the route to the first of `addresses`. */
  readonly resolver?: Resolver;
}

type AddressableQueuePair = QueuePair &
  Required<Pick<QueuePair, 'queuePairAddress' | 'connectQueuePair'>>;

const stateChanged = channel('udapl:state');

/** An endpoint's state machine: it connects or accepts, and tears the connection down. */
export class Connection implements ConnectionEvents {
  readonly queues: EndpointQueues;
  state: EndpointState = 'unconnected';
  info: ConnectionInfo | undefined = undefined;
  /** Why the connection ended, unless that was an orderly disconnect. */
  error: DatError | undefined = undefined;
  /** Whether this side called `connect`, so that the peer's port is a service point's. */
  isActiveSide = false;
  /**
   * Resolves when the connection ends. `reset` makes a new one, so callbacks compare it to tell
   * whether their connection is still the current one.
   */
  ending = new Pending<EndReason>(false);
  /** The promise of the `connect` or `accept` that is under way. */
  attempt: Pending<EstablishedEvent> | undefined = undefined;

  private readonly changes = new Subject<EndpointState>();
  /** Set while the addresses of a host name are being tried. */
  private fallback: AddressFallback | undefined = undefined;
  /** The peer's host and port, for error messages. It is unset until an attempt starts. */
  private peerName: string | undefined = undefined;
  /**
   * The first reported reason why the connection or the attempt ended. It is kept here because the
   * teardown is deferred until the provider's callback has returned.
   */
  private cause: ConnectionEnd | undefined = undefined;
  /** The queue pair whose address the application has taken. `modify` and `reset` replace it. */
  private addressed: QueuePair | undefined = undefined;

  constructor(
    private readonly endpoint: Endpoint,
    setup: EndpointSetup,
  ) {
    this.queues = new EndpointQueues(endpoint, setup, this);
  }

  /**
   * Builds `state$`. Changes are emitted in a microtask, so no subscriber runs during a transition.
   */
  states(loopRef: LoopRef): Observable<EndpointState> {
    return defer(() => {
      const release = loopRef.holdForSubscriber();
      return this.changes.pipe(observeOn(asapScheduler), startWith(this.state), finalize(release));
    }).pipe(inSubscriberContext, handlingPeerErrors);
  }

  setState(state: EndpointState): void {
    this.state = state;
    this.changes.next(state);
    if (!stateChanged.hasSubscribers) return;
    nextMicrotask(() => stateChanged.publish({ endpoint: this.endpoint, state }));
  }

  /** Throws, naming `call`, unless the endpoint is open and in one of the states. */
  expectState(call: string, ...states: EndpointState[]): void {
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
    const attempt = this.beginAttempt(
      'active-connection-pending',
      describePeer(host, port),
      options,
    );
    let isFirst = true;
    const connectTo = (address: string): void => {
      const resolver = isFirst ? target.resolver : undefined;
      try {
        if (!isFirst) queues.replaceQueuePair();
      } catch (cause) {
        this.endNow(unreachableBecause(cause));
      }
      isFirst = false;
      queues.queuePair?.connect({ address, port }, privateData, parameters, resolver);
    };
    const isUnanswered = (): boolean => {
      // Poll first: the answer may have arrived while this thread was busy.
      this.endpoint.adapter.pollDevice();
      const isCurrent = this.attempt === attempt && this.cause === undefined;
      return isCurrent && queues.queuePair?.isUnanswered === true;
    };
    const tryEach = (addresses: readonly string[]): void => {
      if (this.attempt !== attempt) return;
      this.fallback = new AddressFallback([...addresses], { connectTo, isUnanswered });
      this.fallback.next();
    };
    if (isIP(host) !== 0) connectTo(host);
    else if (target.addresses !== undefined) tryEach(target.addresses);
    else {
      const { localAddress = this.endpoint.adapter.attributes.address } = parameters;
      resolveAddresses(host, localAddress).then(tryEach, (cause: unknown) => {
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
    const attempt = this.beginAttempt('completion-pending', describePeer(address, port), options);
    this.queues.queuePair?.accept(request, privateData, parameters);
    return attempt.promise;
  }

  queuePairAddress(gidIndex: number | undefined): QueuePairAddress {
    const queuePair = this.addressableQueuePair('queuePairAddress');
    const address = queuePair.queuePairAddress(gidIndex);
    this.addressed = queuePair;
    return address;
  }

  connectQueuePair(peer: QueuePairAddress, options: PathOptions): Promise<EstablishedEvent> {
    const queuePair = this.addressableQueuePair('connectQueuePair');
    if (queuePair !== this.addressed) {
      throw invalidState(
        'connectQueuePair needs a peer that has this queue pair; call queuePairAddress() first, ' +
          'and again after reset() or modify()',
      );
    }
    const info = queuePair.connectQueuePair(peer, options);
    const peerName = `queue pair ${peer.queuePair} at LID ${peer.lid}, GID ${peer.gid}`;
    const attempt = this.beginAttempt('active-connection-pending', peerName, {});
    this.isActiveSide = false;
    this.established(info);
    return attempt.promise;
  }

  private addressableQueuePair(call: string): AddressableQueuePair {
    this.expectState(call, 'unconnected');
    const { queuePair } = this.queues;
    if (queuePair?.queuePairAddress && queuePair.connectQueuePair)
      return queuePair as AddressableQueuePair;
    const message = `${call} needs an InfiniBand or RoCE adapter, and ${this.endpoint.adapter.name} is not one`;
    throw new DatError('DAT_MODEL_NOT_SUPPORTED', message);
  }

  private beginAttempt(
    state: EndpointState,
    peer: string,
    { timeout = DEFAULT_CONNECT_TIMEOUT_MS, signal }: WaitOptions,
  ): Pending<EstablishedEvent> {
    const attempt = (this.attempt = Pending.watched());
    this.peerName = peer;
    this.isActiveSide = state === 'active-connection-pending';
    attempt.limit(`Connecting with ${peer}`, { timeout, signal }, (error) => {
      if (error.code === 'DAT_ABORT') {
        this.endAttempt()?.reject(error);
        this.endNow({ reason: 'disconnected', detail: 'the attempt was aborted' });
      } else {
        const end = { reason: 'timed-out', detail: `no answer came within ${timeout} ms` } as const;
        this.endNow(this.fallback?.giveUp(end) ?? end);
      }
    });
    this.setState(state);
    // Receives that `cork()` held back must reach the device before the peer can send.
    this.queues.queuePair?.submit();
    return attempt;
  }

  /** Called by the provider when the handshake has succeeded. */
  established(info: ConnectionInfo): void {
    const { endpoint, attempt } = this;
    if (attempt === undefined || this.cause !== undefined) return;
    this.endAttempt();
    this.info = info;
    this.setState('connected');
    endpoint.adapter.counts.established++;
    const privateData = Uint8Array.from(info.privateData);
    const event = { type: 'established', endpoint, privateData } as const;
    this.queues.setup.options.connection?.pushReserved(event);
    attempt.resolve(event);
    this.queues.releaseEarly();
  }

  /**
   * A graceful disconnect: waits for the outstanding requests, and then disconnects the queue pair.
   */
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
      this.setState('disconnect-pending');
      this.queues.drainRequests();
    }
    return done.promise;
  }

  /** Called when the send queue has drained during a graceful disconnect. */
  drained(): void {
    const { queuePair } = this.queues;
    engine.defer(() => {
      if (this.cause === undefined && queuePair === this.queues.queuePair) queuePair?.disconnect();
    });
  }

  /**
   * Called when the connection or the attempt has ended. A deferred task then tries the host's next
   * address, if there is one, or else tears down.
   */
  ended(end: ConnectionEnd): void {
    if (this.cause !== undefined) return;
    const cause = (this.cause = explainIfFull(end));
    engine.defer(() => {
      if (this.cause !== cause || this.state === 'disconnected') return;
      const last = this.fallback === undefined ? cause : this.fallback.failed(cause);
      this.cause = last;
      if (last === undefined) this.fallback?.next();
      else this.endNow(last);
    });
  }

  /**
   * Returns the handler for a peer error that the application leaves unhandled. It breaks the
   * current connection, and does nothing after a `reset`.
   */
  breakOnUnhandled(): (error: DatError) => void {
    const { ending } = this;
    return (error) => {
      if (this.ending !== ending || this.info === undefined) return;
      this.endNow({ reason: 'broken', detail: error.message, cause: error }, error);
    };
  }

  /**
   * Synchronously closes the queue pair, flushes all work and reports the end. A cause that `ended`
   * has recorded takes precedence over `end`. `unhandled` is a peer error that the application did
   * not handle, and becomes `endpoint.error`.
   */
  endNow(end: ConnectionEnd, unhandled?: DatError): void {
    if (this.state === 'disconnected') return;
    const { endpoint } = this;
    const cause = this.withAcceptError((this.cause ??= end));
    const { reason, privateData = new Uint8Array(0) } = cause;
    const error = connectionError(cause, this.peerName);
    const started = this.peerName !== undefined;
    this.queues.close(error);
    this.error = unhandled ?? (reason === 'disconnected' ? undefined : error);
    // A failed connect is an ordinary rejection, which the caller must handle. A failed accept or a
    // disconnect is marked as a peer error, so that it cannot end the process.
    const isFailedConnect = this.state === 'active-connection-pending' && reason !== 'disconnected';
    if (isFailedConnect) this.endAttempt()?.reject(error);
    else this.endAttempt()?.rejectHandled(error);
    this.setState('disconnected');
    if (started || reason !== 'disconnected') {
      endpoint.adapter.counts[counterOf(reason)]++;
      const event = { type: reason, endpoint, privateData, error: this.error };
      this.queues.setup.options.connection?.pushReserved(event);
    }
    if (reason === 'broken') {
      endpoint.adapter.reportAsyncEvent({ type: 'endpoint-broken', endpoint, error });
    }
    this.ending.resolve(reason);
  }

  /** DAT reports any failure of an accept as `'accept-error'`, whatever the provider's reason. */
  private withAcceptError(end: ConnectionEnd): ConnectionEnd {
    const accepting = this.state === 'completion-pending';
    return accepting && end.reason !== 'disconnected' ? { ...end, reason: 'accept-error' } : end;
  }

  private endAttempt(): Pending<EstablishedEvent> | undefined {
    const { attempt } = this;
    this.fallback?.stop();
    this.attempt = this.fallback = undefined;
    return attempt;
  }

  reset(): void {
    this.queues.reopen();
    this.info = this.error = this.cause = this.peerName = undefined;
    this.ending = new Pending(false);
    this.setState('unconnected');
  }

  /** Completes `state$`, when the endpoint has closed. */
  completeStates(): void {
    this.changes.complete();
  }
}

function counterOf(reason: EndReason): 'disconnected' | 'broken' | 'failedAttempts' {
  return reason === 'disconnected' || reason === 'broken' ? reason : 'failedAttempts';
}
