/**
 * The service point and connections that all of a rank's windows share. They are separate from its
 * sessions, but in the same zone. A connection's private data is:
 *
 *     0                  16              20        21
 *     | listener's token | origin's rank | service |
 */
import { randomBytes, timingSafeEqual } from 'node:crypto';
import type {
  CompletionEvent,
  ConnectionRequest,
  DatError,
  Endpoint,
  EventDispatcher,
  ProtectionZone,
  ServicePoint,
} from '../../../dat/index.js';
import { type Coroutine, launch, spawn } from '../../../runtime/coroutine.js';
import { Pending } from '../../../runtime/pending.js';
import { isGone } from '../../../support/arguments.js';
import { rejectionAsFull } from '../../../support/server-full.js';
import { awaitConnection } from '../../common/await-connection.js';
import type { SessionZone } from '../../messaging/index.js';
import { backlogFor } from '../connect-retry.js';
import { lostMemory } from '../errors.js';
import type { Job } from '../job.js';
import type { TypedArray } from '../values.js';
import type { Area } from './access.js';
import { RequestConnection, RequestServer } from './request-connection.js';
import { MAX_IN_FLIGHT, RmaConnection } from './rma-connection.js';
import { type Destination, limitsFor, RmaLink } from './rma-link.js';
import type { Targets } from './targets.js';

export const TOKEN_SIZE = 16;
const RANK_AT = 16;
const SERVICE_AT = 20;

/** What a connection is for. The numbers are wire format. */
const enum Service {
  rdma,
  requests,
}

/** A rank's service point for windows, and the token that it requires. */
export interface ListenerAddress {
  readonly worldRank: number;
  readonly host: string;
  readonly port: number;
  readonly token: Uint8Array;
  /** Whether the side that accepts a connection may be the first to use it. On iWARP it may not. */
  readonly isSymmetric: boolean;
}

/** Whether one rank connects ahead to another. Parity has each dial half of the shared connections. */
function dials(from: ListenerAddress, to: ListenerAddress): boolean {
  const [a, b] = [from.worldRank, to.worldRank];
  if (a === b || !from.isSymmetric || !to.isSymmetric) return true;
  return (a + b) % 2 === 0 ? a < b : a > b;
}

export class RmaNetwork {
  /** The windows that may have operations in progress. */
  readonly active = new Set<Targets>();
  /** This rank's areas, by the id of each window whose registered memory has not been freed. */
  private readonly windows = new Map<number, readonly TypedArray[]>();
  private nextWindow = 0;
  /** A hold on the job's zone, the listener and its token, from the first window on. */
  private opened: { owner: SessionZone; point: ServicePoint; token: Buffer } | undefined;
  /** The outgoing connections, keyed by the target's world rank. */
  private readonly connections = new Map<number, RmaConnection>();
  private readonly requestConnections = new Map<number, RequestConnection>();
  /** The ends through which other ranks reach this one. */
  private readonly served = new Set<Endpoint | RequestServer>();
  /** Those of them that are for RDMA and have been established, keyed by the origin's world rank. */
  private readonly accepted = new Map<number, Endpoint>();
  /** The calls of `connect` that wait for the next connection in either direction. */
  private readonly waiters: Pending<void>[] = [];
  private serverDispatcher: EventDispatcher<CompletionEvent> | undefined = undefined;
  private isFinalized = false;

  constructor(private readonly job: Job) {}

  /** This rank, in the world. */
  get rank(): number {
    return this.job.rank;
  }

  get openWindows(): number {
    return this.windows.size;
  }

  get zone(): ProtectionZone {
    return this.open().owner.zone;
  }

  /** Where other ranks connect. Only the job's ranks learn the token, so only they can. */
  get listener(): ListenerAddress {
    const { point, token } = this.open();
    const isSymmetric = this.job.adapter.attributes.transport !== 'iwarp';
    return { worldRank: this.job.rank, host: point.address, port: point.port, token, isSymmetric };
  }

  /** Returns the connection to a rank, which may be this one. The first call starts to connect. */
  connectionTo(listener: ListenerAddress): RmaConnection {
    let connection = this.connections.get(listener.worldRank);
    if (connection === undefined) {
      connection = this.addConnection(listener.worldRank);
      connection.link.dial(this.destinationOf(listener, Service.rdma), this.wakeWaiters);
    }
    return connection;
  }

  /** Like `connectionTo`, for requests that another rank serves. */
  requestConnectionTo(listener: ListenerAddress): RequestConnection {
    let connection = this.requestConnections.get(listener.worldRank);
    if (connection === undefined) {
      const destination = this.destinationOf(listener, Service.requests);
      connection = new RequestConnection(this.job, this.zone, listener.worldRank, destination);
      this.requestConnections.set(listener.worldRank, connection);
    }
    return connection;
  }

  /**
   * Connects to ranks that each do the same for this one. It also waits for their connections, so
   * that this rank owes them no step of a handshake if it computes next. Two ranks that are both
   * symmetric share one connection.
   */
  *connect(listeners: readonly ListenerAddress[]): Coroutine<void> {
    const own = this.listener;
    const links = listeners.map((other) =>
      dials(own, other) ? this.connectionTo(other).link : undefined,
    );
    for (const [i, other] of listeners.entries()) {
      const { worldRank } = other;
      const isExpected = dials(other, own);
      while (links[i]?.isConnected === false || (isExpected && !this.accepted.has(worldRank))) {
        if (this.job.failure !== undefined) throw this.job.failure;
        const changed = new Pending<void>();
        this.waiters.push(changed);
        yield changed;
      }
      if (this.connections.has(worldRank)) continue;
      this.addConnection(worldRank).link.use(this.accepted.get(worldRank) as Endpoint);
    }
  }

  /** Releases this rank's locks, and resolves when the operations called so far have settled. */
  flush(): Promise<void> {
    const flushes = [...this.active].map((targets) => {
      targets.dropLocks(this.job.closedReason as DatError);
      return targets.flush();
    });
    const awaitAll = function* (): Coroutine<void> {
      for (const flush of flushes) yield* flush;
    };
    return spawn(awaitAll()).promise;
  }

  close(error: DatError): void {
    this.opened?.point.close();
    for (const targets of this.active) targets.fail(error);
    for (const { link } of this.outgoing()) link.close();
    for (const end of this.served) end.close();
    this.serverDispatcher?.close();
    this.wakeWaiters();
  }

  /**
   * Frees the connections' buffers, and the zone if no window is open. Called after `close` at an
   * orderly end of the job, when no operation is in flight.
   */
  finalize(): void {
    this.isFinalized = true;
    this.opened?.owner.registrations.close();
    for (const connection of this.outgoing()) connection.free();
    this.closeZoneIfUnused();
  }

  /** Takes a window's memory, indexed by `Area`, and returns the id by which requests name it. */
  addWindow(areas: readonly TypedArray[]): number {
    const id = this.nextWindow;
    this.nextWindow = (id + 1) >>> 0;
    this.windows.set(id, areas);
    return id;
  }

  removeWindow(id: number): void {
    this.windows.delete(id);
    this.closeZoneIfUnused();
  }

  readonly findArea = (window: number, area: Area): TypedArray | undefined => {
    const memory = this.windows.get(window)?.[area];
    if (memory !== undefined && isGone(memory)) throw lostMemory();
    return memory;
  };

  private addConnection(rank: number): RmaConnection {
    const { zone, registrations } = this.open().owner;
    const link = new RmaLink(this.job, zone, rank, MAX_IN_FLIGHT);
    const connection = new RmaConnection(this.job, link, registrations);
    this.connections.set(rank, connection);
    return connection;
  }

  private outgoing(): (RmaConnection | RequestConnection)[] {
    return [...this.connections.values(), ...this.requestConnections.values()];
  }

  private readonly wakeWaiters = (): void => {
    for (const waiter of this.waiters.splice(0)) waiter.resolve();
  };

  /**
   * Releases the zone once the job has ended and its last window is freed. If the adapter is the
   * application's, nothing else would close it.
   */
  private closeZoneIfUnused(): void {
    if (this.isFinalized && this.openWindows === 0) this.opened?.owner.release();
  }

  private open(): NonNullable<RmaNetwork['opened']> {
    if (this.opened !== undefined) return this.opened;
    const { adapter, size } = this.job;
    const point = adapter.listen({ backlog: backlogFor(size) }).unref();
    point.requests$.subscribe((request) => this.accept(request));
    return (this.opened = { owner: this.job.acquireZone(), point, token: randomBytes(TOKEN_SIZE) });
  }

  private destinationOf({ host, port, token }: ListenerAddress, service: Service): Destination {
    const privateData = Buffer.alloc(SERVICE_AT + 1);
    privateData.set(token);
    privateData.writeUInt32LE(this.job.rank, RANK_AT);
    privateData[SERVICE_AT] = service;
    return { host, port, privateData };
  }

  private accept(request: ConnectionRequest): void {
    const { job, zone } = this;
    const greeting = Buffer.from(request.privateData);
    const isValid =
      greeting.length > SERVICE_AT &&
      timingSafeEqual(greeting.subarray(0, TOKEN_SIZE), this.open().token) &&
      greeting.readUInt32LE(RANK_AT) < job.size &&
      greeting[SERVICE_AT] <= Service.requests;
    if (!isValid) {
      request.reject();
      return;
    }
    const origin = greeting.readUInt32LE(RANK_AT);
    let end: Endpoint | RequestServer;
    try {
      end =
        greeting[SERVICE_AT] === Service.requests
          ? this.createServer(origin)
          : zone.createEndpoint(limitsFor(MAX_IN_FLIGHT));
    } catch {
      request.reject({ privateData: rejectionAsFull('resources') });
      return;
    }
    this.served.add(end);
    launch(
      this.establish(request, end instanceof RequestServer ? end.endpoint : end),
      () => {
        if (!(end instanceof RequestServer)) this.accepted.set(origin, end);
        this.wakeWaiters();
      },
      // The other rank retries, and gets a new endpoint.
      () => {
        this.served.delete(end);
        end.close();
      },
    );
  }

  private createServer(origin: number): RequestServer {
    const dispatcher = (this.serverDispatcher ??= RequestServer.createDispatcher(this.job.adapter));
    return new RequestServer(this.job, this.zone, dispatcher, origin, this.findArea);
  }

  private *establish(request: ConnectionRequest, endpoint: Endpoint): Coroutine<void> {
    const { typeOfService } = this.job;
    yield* awaitConnection(
      endpoint,
      request.accept(endpoint, { timeout: Infinity, typeOfService }),
    );
  }
}
