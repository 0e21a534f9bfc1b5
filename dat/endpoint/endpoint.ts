import { LoopRef } from '../../runtime/loop-ref.js';
import type { Observable } from 'rxjs';
import type { Link, SocketAddress } from '../../provider/attributes.js';
import { checkWait, rejection, type WaitOptions } from '../../runtime/pending.js';
import {
  checkBoolean,
  checkInteger,
  checkPrivateData,
  invalidState,
  readOptions,
} from '../../support/arguments.js';
import {
  checkParameters,
  checkSource,
  checkTarget,
  type DialParameters,
  PARAMETERS,
  type PrivateDataOptions,
  SOURCE,
} from '../../support/connection-options.js';
import type { DatError, EndReason } from '../../support/errors.js';
import { checkResource } from '../adapter/resource.js';
import { Connection, type EndpointState } from '../connection/connection.js';
import type { EstablishedEvent } from '../events/events.js';
import type { ProtectionZone } from '../memory/protection-zone.js';
import type { EndpointCounters, EndpointQueues } from './endpoint-queues.js';
import {
  type EndpointLimits,
  type EndpointOptions,
  EndpointSetup,
  readZoneAndOptions,
} from './endpoint-setup.js';
import { Transfers } from './transfers.js';

export interface ConnectOptions extends PrivateDataOptions, WaitOptions, DialParameters {
  /** An IP address or a name. The default, like any loopback address, means this host. */
  readonly host?: string;
  readonly port: number;
}

export interface DisconnectOptions extends WaitOptions {
  /** Flushes the outstanding requests instead of letting them finish. */
  readonly abrupt?: boolean;
}

/** An endpoint's limits, and what its adapter can do or, once connected, can do with this peer. */
export interface EndpointAttributes extends EndpointLimits {
  readonly placesOnCompletion: boolean;
  readonly sendWaitsForReceive: boolean;
  readonly immediateData: boolean;
  readonly atomics: boolean;
}

export interface EndpointStatus {
  readonly state: EndpointState;
  /** Operations that have not ended, those still waiting their turn included. */
  readonly requests: number;
  readonly receives: number;
  /** Buffers taken from a shared queue whose events have not been taken. */
  readonly heldReceives: number;
}

const CONNECT_OPTIONS = [
  'host',
  'port',
  'privateData',
  'timeout',
  'signal',
  ...PARAMETERS,
  ...SOURCE,
] as const;

/** One end of a reliable connection: DAT's EP, a verbs queue pair with its rdma_cm id. */
export class Endpoint extends Transfers {
  /** The current state at once, then each change. It completes when the endpoint is closed. */
  readonly state$: Observable<EndpointState>;
  /** @internal */
  readonly connection: Connection;
  /** @internal */
  readonly queues: EndpointQueues;
  private readonly loopRef = new LoopRef(this.adapter.loopRef);

  /** @internal */
  constructor(zone: ProtectionZone, options: EndpointOptions) {
    super('endpoint', zone.adapter);
    const setup = new EndpointSetup(zone, options);
    try {
      this.connection = new Connection(this, setup);
    } catch (error) {
      setup.release();
      throw error;
    }
    this.queues = this.connection.queues;
    this.state$ = this.connection.states(this.loopRef);
    this.announce();
  }

  /** Undoes `unref()`. */
  ref(): this {
    this.loopRef.ref();
    return this;
  }

  /** Lets the process end although `state$` has subscribers. Pending promises still keep it alive. */
  unref(): this {
    this.loopRef.unref();
    return this;
  }

  get zone(): ProtectionZone {
    return this.queues.setup.zone;
  }

  /** The dispatchers and the shared queue that it was given. */
  get attachments(): Omit<EndpointOptions, keyof EndpointLimits> {
    const { requests, receives, connection, sharedQueue } = this.queues.setup.options;
    return { requests, receives, connection, sharedQueue };
  }

  get state(): EndpointState {
    return this.connection.state;
  }

  /** Resolves, with the reason, when the connection has ended or the endpoint is closed. */
  get closed(): Promise<EndReason> {
    return this.connection.ending.wanted();
  }

  /** What ended the connection, unless it was an orderly disconnect. */
  get error(): DatError | undefined {
    return this.connection.error;
  }

  /** What carries the connection. This and the two addresses are known once it is established. */
  get link(): Link | undefined {
    return this.connection.info?.link;
  }

  get local(): SocketAddress | undefined {
    return this.connection.info?.local;
  }

  get remote(): SocketAddress | undefined {
    return this.connection.info?.remote;
  }

  get attributes(): EndpointAttributes {
    const { info } = this.connection;
    const { limits } = this.queues.setup;
    const { placesOnCompletion, sendWaitsForReceive, immediateData, atomics } =
      info ?? this.adapter.attributes;
    const maxReadsOut = info?.maxReadsOut ?? limits.maxReadsOut;
    return {
      ...limits,
      maxReadsOut,
      placesOnCompletion,
      sendWaitsForReceive,
      immediateData,
      atomics,
    };
  }

  status(): EndpointStatus {
    const { requests, receives, held } = this.queues;
    const { state } = this;
    return {
      state,
      requests: requests.outstanding,
      receives: receives.outstanding,
      heldReceives: held,
    };
  }

  counters(): EndpointCounters {
    return { ...this.queues.counts };
  }

  /** Connects to a service point. The timeout is 30 seconds unless one is given. */
  connect(options: ConnectOptions): Promise<EstablishedEvent> {
    try {
      options = readOptions('connect', options, CONNECT_OPTIONS);
      const target = checkTarget(options);
      const parameters = { ...checkParameters(options), ...checkSource(options) };
      const limit = this.adapter.attributes.maxPrivateData.connect;
      const privateData = checkPrivateData(options.privateData, 'a connect', limit);
      checkWait('The connect', options);
      this.connection.expect('connect', 'unconnected');
      return this.connection.connect(target, privateData, parameters, options);
    } catch (error) {
      return rejection(error);
    }
  }

  /** Connects to the same service point as an endpoint that is connected: DAT's dup-connect. */
  connectLike(
    other: Endpoint,
    options: Omit<ConnectOptions, 'host' | 'port'> = {},
  ): Promise<EstablishedEvent> {
    try {
      options = readOptions('connectLike', options as ConnectOptions, CONNECT_OPTIONS);
      checkResource('The other endpoint', other, 'endpoint', this.adapter);
      other.connection.expect('connectLike', 'connected');
      if (!other.connection.dialed) {
        throw invalidState(
          'connectLike needs an endpoint that connected, not one that was accepted',
        );
      }
    } catch (error) {
      return rejection(error);
    }
    const { address, port } = other.remote as SocketAddress;
    return this.connect({ ...options, host: address, port });
  }

  /**
   * Ends the connection and resolves with the reason. Outstanding requests finish first, unless it
   * is `abrupt`; a timeout or an abort makes it so. Receives are flushed either way.
   */
  disconnect(options: DisconnectOptions = {}): Promise<EndReason> {
    const { connection } = this;
    try {
      options = readOptions('disconnect', options, ['abrupt', 'timeout', 'signal']);
      const abrupt = checkBoolean('abrupt', options.abrupt ?? false);
      checkWait('The disconnect', options);
      const open = ['connected', 'disconnect-pending'] as const;
      const pending = ['active-connection-pending', 'completion-pending'] as const;
      if (this.state !== 'disconnected') connection.expect('disconnect', ...open, ...pending);
      if (abrupt || !open.some((state) => state === this.state)) {
        connection.endNow({ reason: 'disconnected', detail: 'this side disconnected' });
      }
      return connection.disconnect(options);
    } catch (error) {
      return rejection(error);
    }
  }

  /** Makes a disconnected endpoint ready to connect again. */
  reset(): void {
    this.connection.expect('reset', 'disconnected', 'unconnected');
    this.adapter.checkUsable();
    if (this.state === 'disconnected') this.connection.reset();
  }

  /** Changes options, or the zone, before connecting or accepting. Posted receives are kept. */
  modify(changes: EndpointOptions & { readonly zone?: ProtectionZone }): void {
    const { zone = this.zone, ...options } = readZoneAndOptions('modify', changes);
    checkResource('zone', zone, 'protection-zone', this.adapter);
    const reserved =
      zone === this.zone ? (['reserved', 'passive-connection-pending'] as const) : [];
    this.connection.expect('modify', 'unconnected', 'tentative-connection-pending', ...reserved);
    this.queues.reconfigure(new EndpointSetup(zone, { ...this.queues.setup.options, ...options }));
  }

  /**
   * Limits how many buffers of its shared queue the endpoint may hold. Passing `soft` gives one
   * `'high-watermark'` event; passing `hard` breaks the connection. One left out is cleared.
   */
  setWatermarks(marks: { readonly soft?: number; readonly hard?: number }): void {
    marks = readOptions('setWatermarks', marks, ['soft', 'hard']);
    this.checkOpen();
    if (this.queues.setup.options.sharedQueue === undefined) {
      throw invalidState('Watermarks are for an endpoint that has a sharedQueue');
    }
    const [soft, hard] = (['soft', 'hard'] as const).map((name) =>
      marks[name] === undefined ? Infinity : checkInteger(name, marks[name], 0, 2 ** 31),
    );
    this.queues.softWatermark = soft;
    this.queues.hardWatermark = hard;
  }

  /** @internal */
  protected override usedBy(): string | undefined {
    if (this.state === 'reserved') return 'a service point; close that first';
    const offered = ['passive-connection-pending', 'tentative-connection-pending'];
    return offered.includes(this.state) ? 'a connection request; reject that first' : undefined;
  }

  /** @internal */
  override detach(): void {
    this.connection.endNow({ reason: 'disconnected', detail: 'this side closed the endpoint' });
  }

  /** @internal */
  protected override release(): void {
    this.queues.setup.release();
    this.connection.finish();
    this.adapter.asyncDispatcher.dropUnwatched(this);
    super.release();
  }
}
