import { map, type Observable } from 'rxjs';
import type { SocketAddress } from '../../provider/attributes.js';
import type { IncomingConnection, Listener } from '../../provider/contract.js';
import type { PortSpace } from '../../provider/routes.js';
import { engine } from '../../runtime/engine.js';
import { LoopRef } from '../../runtime/loop-ref.js';
import {
  checkInteger,
  invalidState,
  NO_BYTES,
  readOptions,
  unsupported,
} from '../../support/arguments.js';
import { checkLocalAddress, MAX_BACKLOG } from '../../support/connection-options.js';
import { DatError } from '../../support/errors.js';
import { rejectionAsFull } from '../../support/server-full.js';
import type { InterfaceAdapter } from '../adapter/interface-adapter.js';
import { AdapterResource, checkResource } from '../adapter/resource.js';
import {
  checkEndpointOptions,
  type EndpointOptions,
  readZoneAndOptions,
} from '../endpoint/endpoint-setup.js';
import type { Endpoint } from '../endpoint/endpoint.js';
import { EventDispatcher } from '../events/event-dispatcher.js';
import type { ConnectionRequestEvent, DatEvent } from '../events/events.js';
import type { ProtectionZone } from '../memory/protection-zone.js';
import { ConnectionRequest } from './connection-request.js';
import { checkPortSpace } from './port-space.js';

export interface ListenOptions {
  /** A local IP address. By default the adapter's own, which on `soft` is loopback. */
  readonly host?: string;
  /** The port to listen on. 0, the default, picks a free one. */
  readonly port?: number;
  /** With `'udp'` the requests are lookups of a datagram service; the default is `'tcp'`. */
  readonly portSpace?: PortSpace;
  /** How many requests may be unanswered before more are rejected; 1024 by default. */
  readonly backlog?: number;
  /** Where requests go, instead of to `requests$`. */
  readonly requests?: EventDispatcher;
  /** Reserves this endpoint for the first request, and rejects all others: DAT's RSP. */
  readonly endpoint?: Endpoint;
  /** Creates an endpoint with these options for each request: `DAT_PSP_PROVIDER_FLAG`. */
  readonly createEndpoints?: EndpointOptions & { readonly zone: ProtectionZone };
}

const DEFAULT_BACKLOG = 1024;

const requestOf = (event: DatEvent): ConnectionRequest => (event as ConnectionRequestEvent).request;

/**
 * Listens for connection requests: DAT's PSP or RSP, an `rdma_cm_id` after `rdma_listen`. Its
 * properties are those of `dat_psp_query`, and `close()` is `dat_psp_free`. It keeps the process
 * alive while it is open, unless `unref()` is called.
 */
export class ServicePoint extends AdapterResource {
  readonly address: string;
  readonly port: number;
  readonly portSpace: PortSpace;
  /** The endpoint that is reserved for the first request, if any. */
  readonly endpoint: Endpoint | undefined;
  /** The dispatcher that was given as the `requests` option, if any. */
  readonly requests: EventDispatcher | undefined;
  /** @internal How many requests have been queued or handed out, and not yet answered. */
  pendingRequests = 0;
  private readonly loopRef = new LoopRef(this.adapter.loopRef);
  private readonly backlog: number;
  private readonly listener: Listener;
  /** `requests`, or else a private dispatcher that feeds `requests$` and `for await`. */
  private readonly dispatcher: EventDispatcher;
  private readonly endpointTemplate: ListenOptions['createEndpoints'];
  private isReservationTaken = false;

  /** @internal */
  constructor(adapter: InterfaceAdapter, options: ListenOptions, reusePort = false) {
    super('service-point', adapter);
    checkListenOptions(adapter, options);
    if (reusePort && adapter.attributes.sharesPorts !== true) {
      throw unsupported(adapter.name, 'reusePort', 'sharesPorts');
    }
    const address = checkLocalAddress('To listen, host', options.host);
    const port = checkInteger('port', options.port ?? 0, 0, 65535);
    const backlog = checkInteger('backlog', options.backlog ?? DEFAULT_BACKLOG, 1, MAX_BACKLOG);
    this.backlog = backlog;
    const portSpace = (this.portSpace = checkPortSpace(adapter, options.portSpace));
    this.endpointTemplate = options.createEndpoints;
    this.endpoint = options.endpoint;
    this.requests = options.requests;
    this.dispatcher =
      options.requests ??
      new EventDispatcher(adapter, { streams: ['connection-request'], capacity: backlog }, false);
    const listening = { address, port, backlog, portSpace, reusePort };
    this.listener = adapter.device.listen(listening, (incoming) => {
      adapter.counts.requests++;
      engine.defer(() => this.deliver(incoming));
    });
    this.address = this.listener.local.address;
    this.port = this.listener.local.port;
    // A reservation of 0 entries takes no capacity, but keeps the dispatcher from closing.
    this.dispatcher.reservations.reserve(0);
    this.endpoint?.connection.setState('reserved');
    this.loopRef.hold();
    this.finishOpening();
  }

  /** `address` and `port` together: `rdma_get_local_addr`. */
  get local(): SocketAddress {
    return { address: this.address, port: this.port };
  }

  /**
   * The requests, each of which must be accepted or rejected. They queue until you subscribe. The
   * stream completes when the service point closes.
   */
  get requests$(): Observable<ConnectionRequest> {
    return this.ownDispatcher().events$.pipe(map(requestOf));
  }

  /**
   * Yields the requests one at a time, as `rdma_get_request` does, until the service point closes.
   * Leaving the loop does not close the service point. The loop throws if `requests$` has a
   * subscriber.
   */
  [Symbol.asyncIterator](): AsyncIterableIterator<ConnectionRequest, undefined> {
    const { stream } = this.ownDispatcher();
    const iterator: AsyncIterableIterator<ConnectionRequest, undefined> = {
      [Symbol.asyncIterator]: () => iterator,
      next: async () => {
        const result = await stream.nextResult();
        return result.done ? result : { done: false, value: requestOf(result.value) };
      },
    };
    return iterator;
  }

  /** Undoes `unref()`. */
  ref(): this {
    this.loopRef.ref();
    if (this.requests === undefined) this.dispatcher.ref();
    return this;
  }

  /**
   * Lets the process end although the service point is listening, even if `requests$` or a loop
   * waits for requests. A dispatcher that was given as `requests` has an `unref()` of its own.
   */
  unref(): this {
    this.loopRef.unref();
    if (this.requests === undefined) this.dispatcher.unref();
    return this;
  }

  private ownDispatcher(): EventDispatcher {
    if (this.requests === undefined) return this.dispatcher;
    throw invalidState('This service point sends its requests to a dispatcher; take them there');
  }

  /** @internal Queues a request for the application, or rejects it if there is no place for it. */
  deliver(incoming: IncomingConnection): void {
    if (!this.isOpen || this.isReservationTaken) this.reject(incoming, NO_BYTES);
    else if (this.pendingRequests < this.backlog) this.enqueue(incoming);
    else this.reject(incoming, rejectionAsFull('backlog'));
  }

  private enqueue(incoming: IncomingConnection): void {
    let endpoint;
    try {
      endpoint = this.endpointForRequest();
    } catch (error) {
      const isOutOfResources =
        error instanceof DatError && error.code === 'DAT_INSUFFICIENT_RESOURCES';
      this.reject(incoming, isOutOfResources ? rejectionAsFull('resources') : NO_BYTES);
      return;
    }
    const request = new ConnectionRequest(this, incoming, endpoint);
    if (this.dispatcher.push({ type: 'connection-request', request })) return;
    request.reject({ privateData: rejectionAsFull('backlog') });
  }

  private reject(incoming: IncomingConnection, privateData: Uint8Array): void {
    this.adapter.counts.rejected++;
    if (this.adapter.isUsable) incoming.reject(privateData);
  }

  private endpointForRequest(): Endpoint | undefined {
    if (this.endpoint !== undefined) {
      this.isReservationTaken = true;
      this.endpoint.connection.setState('passive-connection-pending');
      return this.endpoint;
    }
    if (this.endpointTemplate === undefined) return undefined;
    const { zone, ...options } = this.endpointTemplate;
    const endpoint = zone.createEndpoint(options);
    endpoint.connection.setState('tentative-connection-pending');
    return endpoint;
  }

  /**
   * @internal Stops listening, and rejects the requests that are queued on the private dispatcher.
   * Requests that the application has taken, and established connections, stay open.
   */
  protected override release(): void {
    this.listener.close();
    // If a request took the endpoint and it is 'reserved' again, another service point reserved it.
    if (!this.isReservationTaken && this.endpoint?.state === 'reserved') {
      this.endpoint.connection.setState('unconnected');
    }
    this.dispatcher.reservations.release(0);
    if (this.requests === undefined) {
      while (this.dispatcher.length > 0) {
        requestOf(this.dispatcher.take()).close();
      }
      this.dispatcher.close();
    }
    this.loopRef.release();
    super.release();
  }
}

export function readListenOptions(given: ListenOptions): ListenOptions {
  const known = ['host', 'port', 'backlog', 'requests', 'endpoint', 'createEndpoints'] as const;
  const { createEndpoints, ...options } = readOptions('listen', given, [...known, 'portSpace']);
  if (createEndpoints === undefined) return options;
  return { ...options, createEndpoints: readZoneAndOptions('createEndpoints', createEndpoints) };
}

function checkListenOptions(adapter: InterfaceAdapter, options: ListenOptions): void {
  const { requests, endpoint, createEndpoints } = options;
  if (options.portSpace === 'udp' && (endpoint ?? createEndpoints) !== undefined) {
    const message =
      'A lookup is answered, not accepted, so it takes no endpoint or createEndpoints';
    throw new DatError('DAT_INVALID_PARAMETER', message);
  }
  if (requests !== undefined) {
    checkResource('requests', requests, 'event-dispatcher', adapter);
    requests.checkCarries('connection-request', 'The requests');
  }
  if (endpoint !== undefined) {
    checkResource('endpoint', endpoint, 'endpoint', adapter);
    endpoint.connection.expectState('A reserved service point', 'unconnected');
  }
  if (createEndpoints === undefined) return;
  if (endpoint !== undefined) {
    throw new DatError('DAT_INVALID_PARAMETER', 'Give endpoint or createEndpoints, not both');
  }
  const { zone, ...rest } = createEndpoints;
  checkEndpointOptions(checkResource('zone', zone, 'protection-zone', adapter), rest);
}
