/** The two steps that find the way to a peer, and with it the device, for each address of a name. */
import { isIPv4 } from 'node:net';
import type {
  ConnectOptions,
  ResolvedRoute,
  Route,
  RouteOptions,
  WaitOptions,
} from '../../dat/index.js';
import { connectionError } from '../../support/connection-end.js';
import { describePeer, resolveAddresses, unknownHost } from '../../support/host-names.js';
import { canonical, isWildcard } from '../../support/ip.js';
import { Candidates } from './candidates.js';
import { holdAdapterAt, namesNoDevice, sourceFor } from './devices.js';
import type { RouteInfo } from './events.js';
import type { Conclusion, IdCore } from './id-core.js';
import type { LocalEnd, Place } from './local-end.js';

/** The id's own timeout covers every step. */
export const UNLIMITED = { timeout: Infinity };

/** The last step: a connect or a lookup. */
export interface Dialer<Value> {
  dial(route: Route, wait: WaitOptions): Promise<Value>;
  /** Undoes a failed `dial`, so that another address can be tried. Returns whether it could. */
  undo?(): boolean;
}

export class Resolution<Id> {
  /** These two are there from the resolution of the address on. */
  private route: Route | undefined = undefined;
  private candidates!: Candidates;
  /** Where the id was bound, if it was. */
  private place: Place | undefined = undefined;
  private typeOfService: number | undefined = undefined;

  constructor(
    private readonly core: IdCore<Id>,
    private readonly localEnd: LocalEnd<Id>,
  ) {
    core.own(() => this.route?.close());
  }

  /** Whether the name has other addresses, which the id may reach from any local one. */
  get hasAlternatives(): boolean {
    return this.candidates.hasMore && this.place === undefined;
  }

  /** `onDevice` is called as soon as the id has a device, before anything is sent. */
  async resolveAddress(
    host: string,
    port: number,
    onDevice?: () => void,
  ): Promise<Conclusion<RouteInfo>> {
    const { core } = this;
    core.state = 'resolving-address';
    core.peer = describePeer(host, port);
    const addresses = await resolveAddresses(host, core.local?.address ?? '0.0.0.0').catch(
      (cause: unknown) => this.unreachable(unknownHost(cause).detail, cause),
    );
    this.candidates = core.candidates = new Candidates(host, port, addresses);
    const found = await this.untilReached(() => this.findAddress(onDevice));
    return () => this.reached('address-resolved', found);
  }

  async resolveRoute(typeOfService: number | undefined): Promise<Conclusion<RouteInfo>> {
    this.core.state = 'resolving-route';
    this.typeOfService = typeOfService;
    const found = await this.untilReached(async (isNewAddress) => {
      if (isNewAddress) await this.findAddress();
      return this.findRoute();
    });
    return () => this.reached('route-resolved', found);
  }

  /** The steps for further addresses change no state and give no event, which would start more. */
  dial<Value>(dialer: Dialer<Value>): Promise<Value> {
    const step = async (isNewAddress: boolean): Promise<Value> => {
      if (isNewAddress) {
        await this.findAddress();
        this.adopt(await this.findRoute());
        this.checkSource();
      }
      return dialer.dial(this.route as Route, this.wait);
    };
    return this.untilReached(step, () => dialer.undo?.() ?? true);
  }

  /** Gives up the route, and returns how an endpoint can try all the addresses by itself. */
  handOver(): ConnectOptions {
    const { core, typeOfService } = this;
    const { host, port } = this.candidates;
    this.route?.close();
    // The endpoint's timeout must come first, since its error names the addresses.
    return { host, port, typeOfService, timeout: Math.max(Math.floor(core.remainingMs) - 1, 0) };
  }

  private get wait(): WaitOptions {
    return { timeout: this.candidates.shareOf(this.core.remainingMs) };
  }

  private async untilReached<Value>(
    step: (isNewAddress: boolean) => Promise<Value>,
    undo = (): boolean => true,
  ): Promise<Value> {
    for (let isNewAddress = false; ; isNewAddress = true) {
      try {
        return await step(isNewAddress);
      } catch (error) {
        if (this.core.isOver || !this.candidates.canMoveOn(error) || !undo()) throw error;
        this.route?.close();
        this.candidates.moveOn(error);
      }
    }
  }

  private async findAddress(onDevice?: () => void): Promise<ResolvedRoute> {
    const { core } = this;
    const { host, address, port } = this.candidates;
    core.peer = describePeer(host, port) + (host === address ? '' : ` at ${address}`);
    const routed = !core.hasFixedDevice && !namesNoDevice(address);
    const source = routed
      ? await sourceFor(address).catch((cause: unknown) =>
          this.unreachable('this host has no route to it', cause),
        )
      : undefined;
    core.checkAlive();
    const route = this.createRoute(address, source);
    onDevice?.();
    const target = { host: address, port: port === 0 ? undefined : port };
    return route.resolveAddress({ ...target, ...this.wait });
  }

  private findRoute(): Promise<ResolvedRoute> {
    return (this.route as Route).resolveRoute({ typeOfService: this.typeOfService, ...this.wait });
  }

  private createRoute(peer: string, source: string | undefined): Route {
    const { core } = this;
    const { adapter, portSpace } = core.settings;
    try {
      const kept = core.hasFixedDevice ? core.shared : undefined;
      const shared = kept ?? core.moveTo(holdAdapterAt(adapter, source));
      const start = this.startOf(peer, source);
      return (this.route = shared.adapter.createRoute({ portSpace, ...start }));
    } catch (cause) {
      const { code, message } = cause as { code?: string; message: string };
      if (code === 'DAT_INVALID_ADDRESS') this.unreachable(message, cause);
      throw cause;
    }
  }

  /** An id that was bound keeps its port, and its address unless that was a wildcard. */
  private startOf(peer: string, source: string | undefined): RouteOptions {
    const place = (this.place ??= this.localEnd.vacate());
    if (place === undefined) return { localAddress: source };
    const { host, port: localPort } = place;
    if (host !== undefined && !isWildcard(host)) return { localAddress: host, localPort };
    return { localAddress: source ?? (isIPv4(peer) ? '0.0.0.0' : '::'), localPort };
  }

  /** A datagram endpoint stays at the address at which it was made. */
  private checkSource(): void {
    const { fixedSource, local } = this.core;
    if (fixedSource === undefined || local === undefined) return;
    const [fixed, source] = [canonical(fixedSource), canonical(local.address)];
    if (fixed === source || (isWildcard(fixed) && isIPv4(fixed) === isIPv4(source))) return;
    this.unreachable(`the id's endpoint is at ${fixed}, and the route starts at ${source}`);
  }

  private adopt(found: ResolvedRoute): RouteInfo {
    const { core } = this;
    core.checkAlive();
    const { name: adapter, devicePort } = (this.route as Route).adapter.attributes;
    const route = (core.route = { adapter, devicePort, ...found });
    core.local = route.local;
    core.setRemote(route.remote);
    return route;
  }

  private reached(state: 'address-resolved' | 'route-resolved', found: ResolvedRoute): RouteInfo {
    const route = this.adopt(found);
    this.core.state = state;
    this.core.events.push({ type: state, route });
    return route;
  }

  private unreachable(detail: string, cause?: unknown): never {
    throw connectionError({ reason: 'unreachable', detail, cause }, this.core.peer, 'address');
  }
}
