/** The DAT objects that one host has on an adapter. Linux's counterpart is `rds_ib_device`. */
import { existsSync } from 'node:fs';
import { Subscription } from 'rxjs';
import {
  type CompletionEvent,
  type ConnectionRequest,
  DatError,
  type EndedEvent,
  type EstablishedEvent,
  type EventDispatcher,
  type InterfaceAdapter,
  type ProtectionZone,
  type ServicePoint,
} from '../../dat/index.js';
import type { AdapterChoice } from '../common/adapter-choice.js';
import { AdapterPool, isDeviceLoss, type SharedAdapter } from '../common/adapter-pool.js';
import { RegistrationCache } from '../common/registration-cache.js';
import { standardServicePort } from './address.js';
import { FragmentPool } from './fragment-pool.js';

export type LinkEvent = CompletionEvent | EstablishedEvent | EndedEvent;

/** Handles one endpoint's events. `Link` implements it, and is stored in `endpoint.context`. */
export interface EventHandler {
  handle(event: LinkEvent): void;
  /**
   * Posts the frames that are ready. Called once after a batch of events, to post them together.
   */
  transmit(): void;
  /** Whether this handler is in `Device.batch`. Only `Device` reads and writes this flag. */
  isInBatch: boolean;
}

export interface DeviceSettings extends AdapterChoice {
  /** The local address, with its scope if it has one. */
  readonly address: string;
  readonly servicePort: number;
}

export interface DeviceOwner {
  answer(request: ConnectionRequest): void;
  /** The device was removed or failed, or other code has closed the adapter. */
  deviceLost(): void;
}

/** The most events in one batch, after which the links that had events transmit. */
const MAX_BATCH = 64;

const adapters = new AdapterPool();

/**
 * One host's PD, CQ, listener and buffer pools. None of them keeps the process alive: bound sockets
 * do that.
 */
export class Device {
  readonly adapter: InterfaceAdapter;
  /**
   * A PD for this host alone, so that the rkey in an RDS RDMA cookie works only on this host's QPs.
   */
  readonly zone: ProtectionZone;
  /** The dispatcher for the completions and connection events of all this host's links. */
  readonly events: EventDispatcher<LinkEvent>;
  readonly fragments: FragmentPool;
  readonly registrations: RegistrationCache;
  readonly listener: ServicePoint;
  private readonly shared: SharedAdapter;
  private readonly subscriptions = new Subscription();
  /** The DAT objects to close, newest first. */
  private readonly resources: { close(): void }[] = [];
  /** The handlers that have had an event in the current batch, and have yet to transmit. */
  private readonly batch: EventHandler[] = [];
  private eventsInBatch = 0;

  constructor(settings: DeviceSettings, owner: DeviceOwner) {
    const adapterOptions = { ...settings.adapterOptions, address: settings.address };
    this.shared = adapters.acquire({ adapter: settings.adapter, adapterOptions });
    const adapter = (this.adapter = this.shared.adapter);
    try {
      this.zone = this.own(adapter.createProtectionZone());
      this.events = this.own(adapter.createEventDispatcher({ streams: ['dto', 'connection'] }));
      this.listener = this.own(listen(adapter, settings));
    } catch (error) {
      this.close();
      throw error;
    }
    this.fragments = this.own(new FragmentPool(this.zone));
    this.registrations = this.own(new RegistrationCache());
    const { subscriptions } = this;
    subscriptions.add(this.events.unref().events$.subscribe((event) => this.dispatch(event)));
    subscriptions.add(this.listener.unref().requests$.subscribe((each) => owner.answer(each)));
    subscriptions.add(
      this.shared.observe(adapter, (event) => {
        if (isDeviceLoss(event) || event.type === 'closed') owner.deviceLost();
      }),
    );
  }

  private own<T extends { close(): void }>(resource: T): T {
    this.resources.unshift(resource);
    return resource;
  }

  /**
   * Closes the DAT objects one by one and releases the adapter, which may stay open for other hosts
   * or for the application. The caller guarantees that the host's links and regions are closed.
   */
  close(): void {
    this.subscriptions.unsubscribe();
    for (const resource of this.resources) resource.close();
    this.shared.release();
  }

  private dispatch(event: LinkEvent): void {
    const handler = event.endpoint.context as EventHandler;
    handler.handle(event);
    if (!handler.isInBatch) {
      handler.isInBatch = true;
      this.batch.push(handler);
    }
    if (this.events.length > 0 && ++this.eventsInBatch < MAX_BATCH) return;
    this.eventsInBatch = 0;
    for (let next = this.batch.pop(); next !== undefined; next = this.batch.pop()) {
      next.isInBatch = false;
      next.transmit();
    }
  }
}

/** Listens on the service port. If the port is taken, the error names the likely holder. */
function listen(adapter: InterfaceAdapter, { address, servicePort }: DeviceSettings): ServicePoint {
  try {
    return adapter.listen({ host: address, port: servicePort });
  } catch (cause) {
    if (!(cause instanceof DatError) || cause.code !== 'DAT_CONN_QUAL_IN_USE') throw cause;
    const name = adapter.attributes.transport === 'software' ? 'rds_tcp' : 'rds_rdma';
    const wildcards = name === 'rds_tcp' ? ['::'] : ['0.0.0.0', '::'];
    const isKernel =
      wildcards.map(standardServicePort).includes(servicePort) && existsSync(`/sys/module/${name}`);
    const holder = isKernel
      ? `the kernel's own RDS. Unload it with "modprobe -r ${name}", or`
      : 'another process or thread. Bind to another address, or';
    const message =
      `The RDS service port ${servicePort} of ${address} is held by ${holder} ` +
      'create the socket with another servicePort';
    throw new DatError(cause.code, message, { cause });
  }
}
