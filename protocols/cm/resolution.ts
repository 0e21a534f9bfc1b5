/** The two steps that find the way to a peer, and with it the device. */
import { isIPv4 } from 'node:net';
import type { ResolvedRoute, Route, RouteOptions } from '../../dat/index.js';
import { connectionError, describePeer, resolveHost, unknownHost } from '../../dat/support.js';
import { isWildcard } from '../../support/ip.js';
import { holdAdapterAt, namesNoDevice, sourceFor } from './devices.js';
import type { RouteInfo } from './events.js';
import type { Conclusion, IdCore } from './id-core.js';
import type { LocalEnd } from './local-end.js';

/** The id's own timeout covers every step. */
export const UNLIMITED = { timeout: Infinity };

export class Resolution<Id> {
  /** It is there from the resolution of the address on. */
  route: Route | undefined = undefined;

  constructor(
    private readonly core: IdCore<Id>,
    private readonly localEnd: LocalEnd<Id>,
  ) {
    core.own(() => this.route?.close());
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
    const address = await resolveHost(host, core.local?.address ?? '0.0.0.0').catch(
      (cause: unknown) => this.unreachable(unknownHost(cause).detail, cause),
    );
    const routed = (core.shared ?? core.settings.adapter) === undefined && !namesNoDevice(address);
    const source = routed
      ? await sourceFor(address).catch((cause: unknown) =>
          this.unreachable('this host has no route to it', cause),
        )
      : undefined;
    core.checkAlive();
    const route = this.createRoute(address, source);
    onDevice?.();
    const target = { host: address, port: port === 0 ? undefined : port };
    const found = await route.resolveAddress({ ...target, ...UNLIMITED });
    return () => this.reached('address-resolved', found);
  }

  async resolveRoute(typeOfService: number | undefined): Promise<Conclusion<RouteInfo>> {
    this.core.state = 'resolving-route';
    const found = await (this.route as Route).resolveRoute({ typeOfService, ...UNLIMITED });
    return () => this.reached('route-resolved', found);
  }

  private createRoute(peer: string, source: string | undefined): Route {
    const { core } = this;
    const { adapter, portSpace } = core.settings;
    try {
      const shared = core.shared ?? holdAdapterAt(adapter, source);
      if (core.shared === undefined) core.attach(shared);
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
    const place = this.localEnd.vacate();
    if (place === undefined) return { localAddress: source };
    const { host, port: localPort } = place;
    if (host !== undefined && !isWildcard(host)) return { localAddress: host, localPort };
    return { localAddress: source ?? (isIPv4(peer) ? '0.0.0.0' : '::'), localPort };
  }

  private reached(state: 'address-resolved' | 'route-resolved', found: ResolvedRoute): RouteInfo {
    const { core } = this;
    core.checkAlive();
    const { name: adapter, devicePort } = (this.route as Route).adapter.attributes;
    const route = (core.route = { adapter, devicePort, ...found });
    core.local = route.local;
    core.setRemote(route.remote);
    core.state = state;
    core.events.push({ type: state, route });
    return route;
  }

  private unreachable(detail: string, cause: unknown): never {
    throw connectionError({ reason: 'unreachable', detail, cause }, this.core.peer, 'address');
  }
}
