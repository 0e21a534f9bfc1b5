/** An id's state and what it holds, and the rules by which a step ends. */
import {
  DatError,
  type InterfaceAdapter,
  type ProtectionZone,
  type Resource,
  type SocketAddress,
  type WaitOptions,
} from '../../dat/index.js';
import { peerError } from '../../runtime/peer-errors.js';
import { Pending } from '../../runtime/pending.js';
import { nextTurn, now } from '../../runtime/timers.js';
import { invalidState, NO_BYTES, show, unsupported } from '../../support/arguments.js';
import { connectionError } from '../../support/connection-end.js';
import { DEFAULT_CONNECT_TIMEOUT_MS } from '../../support/connection-options.js';
import { describePeer } from '../../support/host-names.js';
import type { Candidates } from './candidates.js';
import { holdAdapter } from './devices.js';
import { EventQueue, type FailureType, type RouteInfo } from './events.js';
import { isDeviceLoss, type News, observe } from './observe.js';
import type { Settings } from './settings.js';
import type { SharedAdapter } from './shared-adapter.js';

export type IdState =
  | 'idle'
  | 'bound'
  | 'listening'
  | 'resolving-address'
  | 'address-resolved'
  | 'resolving-route'
  | 'route-resolved'
  | 'connecting'
  | 'requested'
  | 'accepting'
  | 'connected'
  | 'disconnecting'
  | 'disconnected'
  | 'failed'
  | 'closed';

export type Message = 'connect' | 'accept' | 'reject';

/**
 * What is left of a step once its waiting is over: the change of state and the event. They come in
 * one piece with the next step's start or the promise's end, so that no handler runs in between.
 */
export type Conclusion<Value> = () => Value;

const CALLS = { connect: 'a connect', accept: 'an accept', reject: 'a reject' };
const STEPS: Partial<Record<IdState, 'address' | 'route'>> = {
  'resolving-address': 'address',
  'resolving-route': 'route',
};

export class IdCore<Id> {
  state: IdState = 'idle';
  readonly events = new EventQueue<Id>();
  shared: SharedAdapter | undefined = undefined;
  local: SocketAddress | undefined = undefined;
  remote: SocketAddress | undefined = undefined;
  route: RouteInfo | undefined = undefined;
  privateData: Uint8Array = new Uint8Array(0);
  error: DatError | undefined = undefined;
  /** The other side, in words. */
  peer: string | undefined = undefined;
  candidates: Candidates | undefined = undefined;
  /** Whether a listener made the id, so that its peer can end it between two calls. */
  isPassive = false;
  /** The address of the id's datagram endpoint, once it has one. */
  fixedSource: string | undefined = undefined;
  /** Brings the state up to date with the endpoint's, of which news comes a microtask late. */
  catchUp: (() => void) | undefined = undefined;

  /** Run from last to first, when the id fails or closes. */
  private readonly teardown: (() => void)[] = [];
  private stopObserving: (() => void) | undefined = undefined;
  private underWay: Pick<Pending<unknown>, 'reject' | 'rejectHandled'> | undefined = undefined;
  private deadline = Infinity;
  private isDeviceFixed = false;

  constructor(readonly settings: Settings) {}

  get isOver(): boolean {
    return this.state === 'failed' || this.state === 'closed';
  }

  /** Whether the id must keep its device when it tries another address. */
  get hasFixedDevice(): boolean {
    return this.isDeviceFixed || this.settings.adapter !== undefined;
  }

  /** What is left of the timeout of the steps that are under way. */
  get remainingMs(): number {
    return this.deadline - now();
  }

  expect(call: string, ...states: IdState[]): void {
    this.catchUp?.();
    if (states.includes(this.state)) return;
    const spent = this.state === 'failed' || this.state === 'disconnected';
    const hint = spent ? '; an id is used once, so make a new one' : '';
    const expected = states.map(show).join(' or ');
    const error =
      this.state === 'closed'
        ? new DatError('DAT_INVALID_HANDLE', 'The id is closed; make a new one')
        : invalidState(`${call} needs an id that is ${expected}, not '${this.state}'${hint}`);
    throw this.isPassive && this.error !== undefined ? peerError(error) : error;
  }

  /** For a step to call after each wait, so that it takes nothing more once the id is over. */
  checkAlive(): void {
    if (this.isOver) throw invalidState(`The id is '${this.state}'`);
  }

  /** Takes over the hold on an adapter, on which the id then stays. */
  attach(shared: SharedAdapter): void {
    this.moveTo(shared);
    this.fixDevice();
  }

  /** Takes over the hold on an adapter, in place of the one that an earlier address selected. */
  moveTo(shared: SharedAdapter): SharedAdapter {
    this.detach();
    this.stopObserving = observe(shared.adapter, (news) => this.hear(shared.adapter, news));
    return (this.shared = shared);
  }

  /** For when the user has been given something that belongs to the device. */
  fixDevice(): void {
    this.isDeviceFixed = true;
  }

  device(call: string): SharedAdapter {
    if (this.state === 'closed') this.expect(call);
    const { adapter } = this.settings;
    const atStart = this.state === 'idle' || this.state === 'bound';
    if (this.shared === undefined && adapter !== undefined && atStart)
      this.attach(holdAdapter(adapter));
    if (this.shared !== undefined) return this.shared;
    throw invalidState(`${call} needs a device; bind the id to one address, or resolve an address`);
  }

  zone(call: string): ProtectionZone {
    return this.settings.zone ?? this.device(call).zone;
  }

  own(release: () => void): void {
    this.teardown.push(release);
  }

  /** Closes the endpoint with the id, and passes on the news of it until then. */
  ownEndpoint(endpoint: Resource, observer: (news: News) => void): void {
    this.own(() => endpoint.close());
    this.own(observe(endpoint, observer));
  }

  setRemote(remote: SocketAddress): void {
    this.remote = remote;
    this.peer ??= describePeer(remote.address, remote.port);
  }

  /** Until the id has a device, only the kind of value can be checked. */
  encode(data: unknown, message: Message): Uint8Array {
    const limit = this.shared === undefined ? Infinity : this.limit(message);
    return this.settings.format.encode(data, CALLS[message], limit);
  }

  decode(bytes: Uint8Array, message: Message): Uint8Array | undefined {
    return this.settings.format.decode(bytes, this.limit(message));
  }

  /**
   * Runs steps under one timeout, 30 seconds by default, and one signal. They settle once: if they
   * fail, or anything ends the id first, the id lets go of all that they were waiting for.
   */
  attempt<Value>(options: WaitOptions, steps: () => Promise<Conclusion<Value>>): Promise<Value> {
    const { timeout = DEFAULT_CONNECT_TIMEOUT_MS, signal } = options;
    const pending = Pending.watched<Value>();
    const fail = (error: DatError): void => {
      if (this.underWay === pending) this.fail(error);
    };
    this.underWay = pending;
    this.deadline = now() + timeout;
    pending.limit('The step', { timeout, signal }, (error) => {
      if (error.code === 'DAT_ABORT') fail(error);
      // What has just arrived needs a few microtasks to get here.
      else nextTurn(() => fail(this.timedOut(timeout)));
    });
    steps()
      .then((conclude) => {
        pending.resolve(conclude());
        this.underWay = undefined;
      })
      .catch(fail);
    return pending.promise;
  }

  fail(cause: DatError, type?: FailureType | 'device-removed' | 'disconnected'): void {
    if (this.isOver) return;
    const { underWay, candidates } = this;
    const error = this.withRejectData(underWay && candidates ? candidates.summarize(cause) : cause);
    // Only the side that starts an attempt, and has no other way to hear of it, must be listening.
    const isClose = error.reason === 'disconnected' || error.code === 'DAT_INVALID_HANDLE';
    if (isClose || this.isPassive || this.events.subscribed) underWay?.rejectHandled(error);
    else underWay?.reject(error);
    type ??= this.failureType(error);
    this.error = error;
    this.end('failed');
    this.events.push({ type, error });
  }

  close(): void {
    if (this.state === 'closed') return;
    this.catchUp?.();
    this.underWay?.rejectHandled(new DatError('DAT_ABORT', 'The id was closed during the step'));
    this.end('closed');
    this.events.end();
    this.detach();
  }

  private detach(): void {
    this.stopObserving?.();
    this.shared?.release();
  }

  private end(state: 'failed' | 'closed'): void {
    this.state = state;
    this.underWay = undefined;
    for (const release of this.teardown.splice(0).reverse()) release();
  }

  private limit(message: Message): number {
    const { adapter } = this.shared as SharedAdapter;
    const { attributes } = adapter;
    if (this.settings.portSpace === 'tcp') return attributes.maxPrivateData[message];
    if (attributes.datagrams === undefined)
      throw unsupported(adapter.name, 'datagrams', 'datagrams');
    return attributes.datagrams.maxPrivateData[message];
  }

  private timedOut(timeout: number): DatError {
    const detail = `no answer came within ${timeout} ms`;
    return connectionError({ reason: 'timed-out', detail }, this.peer, STEPS[this.state]);
  }

  private failureType({ code, reason, cause }: DatError): FailureType {
    const step = STEPS[this.state];
    if (step !== undefined && code !== 'DAT_INVALID_PARAMETER') return `${step}-error`;
    if (this.state !== 'connecting') return 'connect-error';
    if (reason === 'unreachable' || reason === 'timed-out') return 'unreachable';
    const { code: errno = 'ECONNREFUSED' } = (cause ?? {}) as { code?: string };
    const refused = reason === 'non-peer-rejected' && errno === 'ECONNREFUSED';
    return refused || reason === 'peer-rejected' ? 'rejected' : 'connect-error';
  }

  private withRejectData(error: DatError): DatError {
    const { code, message, reason, cause, privateData = NO_BYTES } = error;
    if (reason !== 'peer-rejected') return error;
    this.privateData = this.decode(privateData, 'reject') ?? new Uint8Array(0);
    return new DatError(code, message, { reason, cause, privateData: this.privateData });
  }

  private hear({ name }: InterfaceAdapter, news: News): void {
    if (news.type === 'closed') this.close();
    if (news.type === 'address-changed') this.events.push({ type: news.type });
    if (!isDeviceLoss(news)) return;
    this.catchUp?.();
    const message = `The device ${name} has gone; close the id, and make a new one`;
    const error = new DatError('DAT_CONNECTION_EVENT_BROKEN', message, { reason: 'broken' });
    if (this.state === 'failed') this.events.push({ type: 'device-removed', error });
    else this.fail(error, 'device-removed');
  }
}

/** The promise of a call whose checks may throw. What a close causes is marked as handled. */
export function settle<Value>(
  core: Pick<IdCore<unknown>, 'state'>,
  call: () => Promise<Value>,
): Promise<Value> {
  const pending = Pending.watched<Value>();
  call().then(
    (value) => pending.resolve(value),
    (error: unknown) => {
      const isClose =
        error instanceof DatError &&
        (core.state === 'closed' || error.code === 'DAT_INVALID_HANDLE');
      if (isClose) pending.rejectHandled(error);
      else pending.reject(error as DatError);
    },
  );
  return pending.promise;
}
