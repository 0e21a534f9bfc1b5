/**
 * The server's side of the handshake. A client passes through two bounded stages:
 *
 *     connection    valid      waiting   accept    handshakes    hello
 *     request    -> greeting   requests  ------>   (half open)   ----> `onSession`
 */
import type { ConnectionRequest, InterfaceAdapter, ServicePoint } from '../../dat/index.js';
import { invalidState } from '../../support/arguments.js';
import { BySource } from '../../support/by-source.js';
import { Handshakes } from './handshakes.js';
import { Memory, type Registration } from './memory.js';
import {
  decodeGreeting,
  encodeGreeting,
  encodeReject,
  type Greeting,
  helloProof,
  type RejectReason,
} from './private-data.js';
import { SessionEndpoint } from './session-endpoint.js';
import { SessionZone } from './session-zone.js';
import { Session } from './session.js';
import type { Settings } from './settings.js';
import { SharedDispatcher } from './shared-dispatcher.js';
import { suitsSharedReceives } from './shared-receives.js';

export interface ListenerOptions {
  readonly host?: string;
  readonly port?: number;
  /** Whether other listeners may share the port. */
  readonly reusePort?: boolean | 'if-supported';
  /** How many sessions may be half open. */
  readonly backlog: number;
  readonly handshakeTimeout: number;
  /** The zone of all the sessions. By default each has its own. */
  readonly zone?: SessionZone;
  /** Without `zone`: whether to make one, if that lets the sessions share receives. */
  readonly sharedQueue?: boolean;
  /** Whether to reject clients for now. */
  isFull(): boolean;
  /** Takes a session, which is unreferenced, and must set its handler. */
  onSession(session: Session): void;
  /** The listener has closed by itself, because its adapter was closed or its device was lost. */
  onClosed(isDeviceLost: boolean): void;
}

const MAX_WAITING_REQUESTS = 1024;

interface WaitingRequest {
  readonly request: ConnectionRequest;
  readonly peer: Greeting;
}

export class Listener {
  readonly adapter: InterfaceAdapter;
  readonly servicePoint: ServicePoint;
  isOpen = true;
  private readonly shared: SharedDispatcher;
  private readonly zone: SessionZone | undefined;
  /** Requests that wait for room among the handshakes. */
  private readonly waiting = new BySource<WaitingRequest>();
  private readonly handshakes: Handshakes;

  constructor(
    private readonly settings: Settings,
    private readonly options: ListenerOptions,
  ) {
    const { host, port, reusePort = false } = options;
    this.handshakes = new Handshakes(options.backlog, options.handshakeTimeout);
    this.shared = SharedDispatcher.acquire(settings);
    this.adapter = this.shared.adapter;
    try {
      const makesZone = options.sharedQueue === true && suitsSharedReceives(this.adapter);
      this.zone = makesZone ? new SessionZone(this.adapter) : options.zone?.retain();
      // A larger backlog than `MAX_WAITING_REQUESTS`, so that our limit applies first: the service
      // point's is not fair between source addresses.
      const listening = { host, port, backlog: 2 * MAX_WAITING_REQUESTS };
      const sharesPort =
        reusePort === 'if-supported' ? this.adapter.attributes.sharesPorts : reusePort;
      this.servicePoint = sharesPort
        ? this.adapter.listenShared(listening)
        : this.adapter.listen(listening);
    } catch (error) {
      this.zone?.release();
      this.shared.release();
      throw error;
    }
    this.servicePoint.requests$.subscribe({
      next: (request) => this.onRequest(request),
      complete: () => {
        if (this.isOpen) options.onClosed(this.adapter.isOpen);
        this.close();
      },
    });
  }

  /** Stops listening, and drops the half-open sessions. */
  close(): void {
    if (!this.isOpen) return;
    this.isOpen = false;
    this.servicePoint.close();
    for (const entry of this.waiting) this.rejectWaiting(entry);
    this.handshakes.close();
    this.zone?.release();
    this.shared.release();
  }

  /** Allocates memory of the adapter's, and keeps the adapter open until that is closed. */
  allocate(size: number): Registration {
    if (!this.isOpen) throw invalidState('The server is closed, so it allocates no more memory');
    const memory = new Memory(this.shared, new SessionZone(this.adapter), false);
    try {
      return memory.allocate(size);
    } finally {
      memory.close();
    }
  }

  /** Queues a request or, if its greeting is bad, rejects it before any memory is registered. */
  private onRequest(request: ConnectionRequest): void {
    const peer = decodeGreeting(request.privateData, this.settings.token);
    if (typeof peer === 'string') reject(request, peer);
    else this.addWaiting({ request, peer });
    this.acceptWaiting();
  }

  /** Queues a request. On overflow, rejects one from the source address that has the most. */
  private addWaiting(entry: WaitingRequest): void {
    const { waiting } = this;
    const source = entry.request.remote.address;
    waiting.add(source, entry);
    if (waiting.size <= MAX_WAITING_REQUESTS) return;
    this.rejectWaiting(waiting.oldestOfLargest(waiting.count(source)) ?? entry);
  }

  private rejectWaiting(entry: WaitingRequest): void {
    this.waiting.delete(entry);
    reject(entry.request, 'busy');
  }

  /** Starts handshakes while there is room, first for the source address that has the fewest. */
  private acceptWaiting(): void {
    const { waiting, handshakes } = this;
    for (let entry; (entry = waiting.oldestOfBest((source) => -handshakes.count(source)));) {
      const { request, peer } = entry;
      if (!handshakes.hasRoomFor(request.remote.address)) break;
      waiting.delete(entry);
      try {
        if (this.options.isFull()) reject(request, 'busy');
        else this.accept(request, peer);
      } catch {
        // Memory or descriptors have run out, which must not end the server.
        reject(request, 'busy');
      }
    }
    handshakes.updateDeadline(waiting.size > 0);
  }

  private accept(request: ConnectionRequest, peer: Greeting): void {
    const { settings, handshakes } = this;
    const usesRing = peer.usesRing && request.hasMessageRing;
    const resources = new SessionEndpoint(this.shared, this.zone, peer);
    const buffers = peer.slots === undefined ? undefined : resources.buffers;
    const privateData = encodeGreeting(settings, this.adapter, usesRing, buffers, peer.bytes);
    const { keepAlive, typeOfService } = settings;
    const parameters = { privateData, timeout: Infinity, keepAlive, typeOfService };
    let session: Session | undefined;
    const accept = (): void => {
      request
        .accept(resources.endpoint, parameters)
        .catch((error: unknown) => session?.fail(error));
    };
    // A ring exists only after the accept, whereas receives must be posted before it.
    try {
      if (usesRing) accept();
      session = new Session(resources, settings, peer, usesRing);
    } catch (error) {
      resources.close();
      throw error;
    }
    const opened = session;
    const endHandshake = (): void => {
      if (handshakes.delete(opened)) this.acceptWaiting();
    };
    // The application cannot unreference a session that it has not seen.
    opened.loopRef.unref();
    handshakes.add(request.remote.address, opened);
    void opened.finished.promise.then(endHandshake);
    opened.openAsServer(peer, helloProof(settings.token, peer.bytes, privateData), () => {
      this.options.onSession(opened);
      endHandshake();
    });
    if (!usesRing) accept();
  }
}

function reject(request: ConnectionRequest, reason: RejectReason): void {
  if (request.isOpen) request.reject({ privateData: encodeReject(reason) });
}
