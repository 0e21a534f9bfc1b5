/** The client or server of a running case: its adapter, its objects and its out-of-band channel. */
import assert from 'node:assert/strict';
import { firstValueFrom } from 'rxjs';
import { CHILD_KINDS } from '../../dat/adapter/resource.js';
import type * as dat from '../../dat/index.js';
import { RemoteSegment } from '../../dat/index.js';
import { pattern } from './checks.js';

export type Role = 'client' | 'server';

/**
 * The out-of-band channel between the two sides. It carries cloneable values, in order, and does
 * not use the adapter under test.
 */
export interface OutOfBand {
  send(value: unknown): void;
  receive(): Promise<unknown>;
}

export interface Target {
  readonly host: string;
  readonly port: number;
}

const BARRIER = 'barrier';

export class Side {
  readonly pz: dat.ProtectionZone;
  private readonly owned: dat.Resource[] = [];

  constructor(
    readonly role: Role,
    readonly ia: dat.InterfaceAdapter,
    private readonly oob: OutOfBand,
  ) {
    this.pz = this.own(ia.createProtectionZone());
  }

  /**
   * Registers an object to be closed after the case. An unregistered one that is left open is a
   * leak.
   */
  own<T extends dat.Resource>(resource: T): T {
    this.owned.push(resource);
    return resource;
  }

  endpoint(options?: dat.EndpointOptions): dat.Endpoint {
    return this.own(this.pz.createEndpoint(options));
  }

  dispatcher<Stream extends dat.EventStream = Exclude<dat.EventStream, 'async'>>(
    options?: dat.EventDispatcherOptions<Stream>,
  ): dat.EventDispatcher<dat.EventsOfStream[Stream]> {
    return this.own(this.ia.createEventDispatcher(options));
  }

  /** An endpoint whose requests and receives complete on one new dispatcher. */
  posting(options?: dat.EndpointOptions): {
    ep: dat.Endpoint;
    evd: dat.EventDispatcher<dat.CompletionEvent>;
  } {
    const evd = this.dispatcher({ streams: ['dto', 'rmr-bind'] });
    return { ep: this.endpoint({ requests: evd, receives: evd, ...options }), evd };
  }

  zeros(size: number, options?: dat.RegionOptions): dat.LocalMemoryRegion {
    return this.own(this.pz.allocate(size, options));
  }

  /** A region that holds `pattern(size, seed)`. */
  filled(size: number, seed: number, options?: dat.RegionOptions): dat.LocalMemoryRegion {
    const region = this.zeros(size, options);
    region.bytes.set(pattern(size, seed));
    return region;
  }

  /** Sends a value to the other side, out of band. */
  oobSend(value: unknown): void {
    this.oob.send(value);
  }

  oobReceive<T>(): Promise<T> {
    return this.oob.receive() as Promise<T>;
  }

  /** Waits until the other side has reached its matching call. */
  async barrier(): Promise<void> {
    this.oobSend(BARRIER);
    assert.equal(await this.oobReceive(), BARRIER, 'The two ends of the case are out of step');
  }

  oobSendRemote(remote: RemoteSegment): void {
    this.oobSend(remote.encode());
  }

  async oobReceiveRemote(): Promise<RemoteSegment> {
    return RemoteSegment.decode(await this.oobReceive<Uint8Array>());
  }

  /** Listens, and sends the address to the other side. */
  listen(options?: dat.ListenOptions): dat.ServicePoint {
    const point = this.own(this.ia.listen(options));
    this.oobSend({ host: point.address, port: point.port } satisfies Target);
    return point;
  }

  /** Listens for one request, which the other side makes with `connect`. */
  async request(options?: dat.ListenOptions): Promise<dat.ConnectionRequest> {
    return firstValueFrom(this.listen(options).requests$);
  }

  async connect(
    ep: dat.Endpoint,
    options?: Omit<dat.ConnectOptions, keyof Target>,
  ): Promise<dat.EstablishedEvent> {
    return ep.connect({ ...(await this.oobReceive<Target>()), ...options });
  }

  /** Connects an endpoint to the one that the other side passes to its matching call. */
  async establish(ep = this.endpoint()): Promise<dat.Endpoint> {
    if (this.role === 'client') await this.connect(ep);
    else await (await this.request()).accept(ep);
    // Many cases have the server send first, which races with an iWARP client's handshake.
    if (this.ia.attributes.transport === 'iwarp') await this.barrier();
    return ep;
  }

  /** Closes what the case opened, one object at a time, and checks that nothing is left. */
  closeAll(): void {
    for (const kind of CHILD_KINDS) {
      for (const resource of this.owned) if (resource.kind === kind) resource.close();
    }
    const leaks = Object.entries(this.ia.resources()).filter(([, count]) => count > 0);
    assert.deepEqual(leaks, [], `Objects were left open: ${leaks.join('; ')}`);
    this.ia.close({ graceful: true });
  }
}
