/** What RDS holds on an adapter for one local address. All of it goes when the device does. */
import { existsSync } from 'node:fs';
import { Subscription } from 'rxjs';
import {
  type AdapterOptions,
  type CompletionEvent,
  type ConnectionRequest,
  DatError,
  type EndedEvent,
  type EstablishedEvent,
  type EventDispatcher,
  type InterfaceAdapter,
  openAdapter,
  type ProtectionZone,
  type ServicePoint,
} from '../../dat/index.js';
import { isLoopback } from '../../support/ip.js';
import { ownerOf } from '../common/address-owner.js';
import { standardServicePort } from './address.js';
import { FragmentPool } from './fragment-pool.js';
import { RegistrationPool } from './registration-pool.js';

export type LinkEvent = CompletionEvent | EstablishedEvent | EndedEvent;

/** The context of each endpoint. */
export interface EventHandler {
  handle(event: LinkEvent): void;
  /** Called after a run of events, to answer them all at once. */
  pump(): void;
  /** The device's own note that `pump` is due. */
  touched: boolean;
}

export interface DeviceSettings {
  /** As for `openAdapter`. */
  readonly adapter: string | undefined;
  readonly adapterOptions: AdapterOptions;
  /** With its scope, if it has one. */
  readonly address: string;
  readonly servicePort: number;
}

export interface DeviceOwner {
  answer(request: ConnectionRequest): void;
  deviceLost(): void;
}

const MAX_RUN = 64;

/** The local-address check: names the adapter to open, unless the user has or the default will do. */
export function adapterFor(address: string): string | undefined {
  if (process.env.UDAPL_ADAPTER) return process.env.UDAPL_ADAPTER;
  if (isLoopback(address)) return 'soft';
  // By its address, since a device that returns may have another name.
  return ownerOf(address, 'socket') === undefined ? undefined : address;
}

export class Device {
  readonly adapter: InterfaceAdapter;
  readonly zone: ProtectionZone;
  readonly events: EventDispatcher<LinkEvent>;
  readonly fragments: FragmentPool;
  readonly registrations: RegistrationPool;
  readonly listener: ServicePoint;
  private readonly subscriptions = new Subscription();
  private readonly touched: EventHandler[] = [];
  private run = 0;

  constructor(settings: DeviceSettings, owner: DeviceOwner) {
    const { address } = settings;
    const adapter = openAdapter(settings.adapter, { ...settings.adapterOptions, address });
    try {
      this.zone = adapter.createProtectionZone();
      this.events = adapter.createEventDispatcher({ streams: ['dto', 'connection'] });
      this.listener = listen(adapter, settings);
    } catch (error) {
      adapter.close();
      throw error;
    }
    this.adapter = adapter;
    this.fragments = new FragmentPool(this.zone);
    this.registrations = new RegistrationPool(this.zone);
    for (const subscription of [
      this.events.events$.subscribe((event) => this.dispatch(event)),
      this.listener.requests$.subscribe((request) => owner.answer(request)),
      adapter.asyncEvents$.subscribe({
        next: ({ type }) => {
          if (type === 'device-removed' || type === 'device-failed') owner.deviceLost();
        },
        // Something else has closed the adapter, since `close` unsubscribes first.
        complete: () => owner.deviceLost(),
      }),
    ]) {
      this.subscriptions.add(subscription);
    }
  }

  close(): void {
    this.subscriptions.unsubscribe();
    this.registrations.flush();
    this.adapter.close();
  }

  private dispatch(event: LinkEvent): void {
    const handler = event.endpoint.context as EventHandler;
    handler.handle(event);
    if (!handler.touched) {
      handler.touched = true;
      this.touched.push(handler);
    }
    if (this.events.length > 0 && ++this.run < MAX_RUN) return;
    this.run = 0;
    for (let next = this.touched.pop(); next !== undefined; next = this.touched.pop()) {
      next.touched = false;
      next.pump();
    }
  }
}

function listen(adapter: InterfaceAdapter, { address, servicePort }: DeviceSettings): ServicePoint {
  try {
    return adapter.listen({ host: address, port: servicePort });
  } catch (cause) {
    if (!(cause instanceof DatError) || cause.code !== 'DAT_CONN_QUAL_IN_USE') throw cause;
    const name = adapter.attributes.transport === 'software' ? 'rds_tcp' : 'rds_rdma';
    const kernels = name === 'rds_tcp' ? ['::'] : ['0.0.0.0', '::'];
    const isKernel =
      kernels.map(standardServicePort).includes(servicePort) && existsSync(`/sys/module/${name}`);
    const holder = isKernel
      ? `the kernel's own RDS. Unload it with "modprobe -r ${name}", or`
      : 'another process or thread. Bind to another address, or';
    const message =
      `The RDS service port ${servicePort} of ${address} is held by ${holder} ` +
      'create the socket with another servicePort';
    throw new DatError(cause.code, message, { cause });
  }
}
