/** One end of a running case: its adapter, what it has opened, and its line to the other end. */
import assert from 'node:assert/strict';
import { firstValueFrom } from 'rxjs';
import { CHILD_KINDS } from '../../dat/adapter/resource.js';
import type * as dat from '../../dat/index.js';
import { RemoteSegment } from '../../dat/index.js';
import { pattern } from './checks.js';

export type Role = 'client' | 'server';

/** Carries values that can be cloned, in order, apart from the adapter under test. */
export interface Line {
  tell(value: unknown): void;
  hear(): Promise<unknown>;
}

export interface Target {
  readonly host: string;
  readonly port: number;
}

const MEETING = 'meeting';

export class Side {
  readonly pz: dat.ProtectionZone;
  private readonly owned: dat.Resource[] = [];

  constructor(
    readonly role: Role,
    readonly ia: dat.InterfaceAdapter,
    private readonly line: Line,
  ) {
    this.pz = this.own(ia.createProtectionZone());
  }

  /** Has the object closed after the case. Whatever else is open then is a leak. */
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

  tell(value: unknown): void {
    this.line.tell(value);
  }

  hear<T>(): Promise<T> {
    return this.line.hear() as Promise<T>;
  }

  /** Waits until the other end has come to its matching call. */
  async meet(): Promise<void> {
    this.tell(MEETING);
    assert.equal(await this.hear(), MEETING, 'The two ends of the case are out of step');
  }

  tellRemote(remote: RemoteSegment): void {
    this.tell(remote.encode());
  }

  async hearRemote(): Promise<RemoteSegment> {
    return RemoteSegment.decode(await this.hear<Uint8Array>());
  }

  /** Listens, and tells the other end where. */
  listen(options?: dat.ListenOptions): dat.ServicePoint {
    const point = this.own(this.ia.listen(options));
    this.tell({ host: point.address, port: point.port } satisfies Target);
    return point;
  }

  /** Listens for one request, which the other end makes with `connect`. */
  async request(options?: dat.ListenOptions): Promise<dat.ConnectionRequest> {
    return firstValueFrom(this.listen(options).requests$);
  }

  async connect(
    ep: dat.Endpoint,
    options?: Omit<dat.ConnectOptions, keyof Target>,
  ): Promise<dat.EstablishedEvent> {
    return ep.connect({ ...(await this.hear<Target>()), ...options });
  }

  /** Connects an endpoint with the one that the other end gives to its matching call. */
  async join(ep = this.endpoint()): Promise<dat.Endpoint> {
    if (this.role === 'client') await this.connect(ep);
    else await (await this.request()).accept(ep);
    // Many cases have the server send first, which races with an iWARP client's handshake.
    if (this.ia.attributes.transport === 'iwarp') await this.meet();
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
