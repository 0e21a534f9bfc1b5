/** The steps that give an id its own address and port: bind and listen. */
import { isIP } from 'node:net';
import {
  type ConnectionRequest,
  DatError,
  type SocketAddress,
  type WaitOptions,
} from '../../dat/index.js';
import { Pending } from '../../runtime/pending.js';
import { checkInteger, invalidParameter, show } from '../../support/arguments.js';
import { DEFAULT_CONNECT_TIMEOUT_MS, MAX_BACKLOG } from '../../support/connection-options.js';
import { resolveHost } from '../../support/host-names.js';
import { canonical, isWildcard } from '../../support/ip.js';
import { type Binding, type Claimant, type LocalSite, WildcardBinding } from './binding.js';
import { addressOfInterface, holdAdapter, holdAdapterAt } from './devices.js';
import type { IdCore } from './id-core.js';
import type { SharedAdapter } from './shared-adapter.js';

/** The timeout, 30 seconds by default, and the signal limit the wait for the address of a name. */
export interface BindOptions extends WaitOptions {
  /**
   * A local address or name, which selects its device. `0.0.0.0` stands for every IPv4 address of
   * every device, and `::` for every address. So does no host, except that `soft` keeps to loopback.
   */
  readonly host?: string;
  /** A network interface, in place of `host`: it stands for the interface's best address. */
  readonly interface?: string;
  /** 0, the default, picks a free one. */
  readonly port?: number;
}

export const BIND_OPTIONS = ['host', 'interface', 'port'] as const;

/** Room in a service point beyond the id's backlog, so that the id chooses whom to refuse. */
const BACKLOG_HEADROOM = 256;

export interface Place {
  readonly host: string | undefined;
  readonly port: number;
}

export function checkPlace(options: BindOptions): Place {
  const { host } = options;
  const port = checkInteger('port', options.port ?? 0, 0, 65535);
  if (host !== undefined && (typeof host !== 'string' || host === '')) {
    throw invalidParameter('host', 'an IP address or a host name', host);
  }
  if (options.interface === undefined) return { host, port };
  if (host === undefined) return { host: addressOfInterface(options.interface), port };
  throw new DatError('DAT_INVALID_PARAMETER', 'Give host or interface, not both');
}

export const isName = (host: string | undefined): host is string =>
  host !== undefined && isIP(host) === 0;

export class LocalEnd<Id> {
  private binding: Binding | undefined = undefined;
  private place: Place | undefined = undefined;

  constructor(private readonly core: IdCore<Id>) {
    core.own(() => this.vacate());
  }

  get sites(): readonly LocalSite[] {
    return this.binding?.sites ?? [];
  }

  /** The address of a local name. Giving up on it leaves the id as it was. */
  lookUp(host: string, options: WaitOptions): Promise<string> {
    const { core } = this;
    core.expect('Looking up a local name', 'idle');
    const { timeout = DEFAULT_CONNECT_TIMEOUT_MS, signal } = options;
    const found = new Pending<string>();
    found.limit(`Looking up ${show(host)}`, { timeout, signal }, (error) => found.reject(error));
    core.own(() => found.reject(new DatError('DAT_ABORT', 'The id ended during the step')));
    resolveHost(host, '0.0.0.0').then(
      (address) => found.resolve(address),
      (cause: unknown) => {
        const message = `The name ${show(host)} has no address`;
        found.reject(new DatError('DAT_INVALID_ADDRESS', message, { cause }));
      },
    );
    return found.promise;
  }

  bind(place: Place): SocketAddress {
    const { portSpace } = this.core.settings;
    return this.claim(place, ({ adapter }, { address, port }) => {
      const route = adapter.createRoute({ portSpace, localAddress: address, localPort: port });
      return { local: route.local as SocketAddress, close: () => route.close() };
    });
  }

  /** Binds to the address that the id's adapter, or else the default one, calls its own. */
  bindToOwnAddress(): void {
    const { core } = this;
    const shared = core.shared ?? holdAdapter(core.settings.adapter);
    if (core.shared === undefined) core.attach(shared);
    this.bind({ host: shared.adapter.attributes.address, port: 0 });
  }

  /** With no place it takes over the one that was bound. */
  listen(
    place: Place | undefined,
    limit: number,
    onRequest: (request: ConnectionRequest, shared: SharedAdapter) => void,
  ): SocketAddress {
    const { portSpace } = this.core.settings;
    const local = this.claim(place ?? (this.vacate() as Place), (shared, wanted, onLoss) => {
      const { address: host, port } = wanted;
      const most = Math.min(shared.adapter.attributes.maxDispatcherCapacity, MAX_BACKLOG);
      const backlog = Math.max(limit, Math.min(limit + BACKLOG_HEADROOM, most));
      const point = shared.adapter.listen({ host, port, portSpace, backlog });
      const requests = point.requests$.subscribe({
        next: (request) => onRequest(request, shared),
        complete: onLoss,
      });
      const close = (): void => {
        requests.unsubscribe();
        point.close();
      };
      return { local: { address: point.address, port: point.port }, close };
    });
    const { binding, core } = this;
    if (binding instanceof WildcardBinding) binding.follow((event) => core.events.push(event));
    return local;
  }

  /** Lets go of the port, for the next step to take it at once, and says where it was. */
  vacate(): Place | undefined {
    const { place } = this;
    this.binding?.close();
    this.binding = this.place = undefined;
    return place;
  }

  private claim({ host, port }: Place, claimant: Claimant): SocketAddress {
    const { core } = this;
    const anywhere = host === undefined || isWildcard(host);
    const fixed = core.shared !== undefined || typeof core.settings.adapter === 'object';
    this.binding =
      anywhere && !fixed
        ? this.bindEverywhere({ host, port }, claimant)
        : this.bindOne({ host, port }, claimant);
    core.local = this.binding.local;
    this.place = { host, port: core.local.port };
    return core.local;
  }

  private bindOne({ host, port }: Place, claimant: Claimant): Binding {
    const { core } = this;
    const shared = core.shared?.hold() ?? holdAdapterAt(core.settings.adapter, host);
    try {
      // The id itself hears of the loss of its device.
      const claim = claimant(shared, { address: host, port }, () => undefined);
      if (core.shared === undefined) core.attach(shared.hold());
      return { ...claim, sites: [{ adapter: shared.adapter.name, address: claim.local.address }] };
    } finally {
      shared.release();
    }
  }

  private bindEverywhere({ host, port }: Place, claimant: Claimant): Binding {
    const { adapter: name, portSpace } = this.core.settings;
    // The name may be an address, or an entry of dat.conf.
    const named = name === undefined ? undefined : holdAdapter(name);
    try {
      const wildcard = { host: host && canonical(host), portSpace, adapter: named?.adapter.name };
      return new WildcardBinding(wildcard, port, claimant);
    } finally {
      named?.release();
    }
  }
}
