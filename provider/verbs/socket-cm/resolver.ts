/** The steps of a route. They only choose addresses: the path is not known until the handshake. */
import { unreachableBecause } from '../../../support/connection-end.js';
import type { DialParameters } from '../../../support/connection-options.js';
import { attempt } from '../../../support/errors.js';
import type { SocketAddress } from '../../attributes.js';
import type { Outcome, ResolvedRoute, Resolver, RouteOptions } from '../../routes.js';
import { type HeldPort, holdPort } from '../../sockets/held-port.js';
import { ownAddress } from '../binding.js';
import type { Profile } from '../profile.js';
import { fromTcp, routeTo, toTcp } from './socket.js';

export class SocketResolver implements Resolver {
  readonly local: SocketAddress | undefined;
  private readonly address: string | undefined;
  private readonly held: HeldPort | undefined;
  private route: ResolvedRoute | undefined;
  private typeOfService: number | undefined;

  constructor(
    private readonly profile: Profile,
    { localAddress, localPort }: RouteOptions,
  ) {
    if (localAddress === undefined && localPort === undefined) return;
    const address = (this.address = ownAddress(profile, localAddress));
    const port = localPort ?? 0;
    const hold = (): HeldPort => holdPort(toTcp({ address, port }));
    this.held = attempt(`bind to port ${port} of ${address}`, hold);
    // With no `localPort` to reserve, the bind only checked that the address is this host's.
    if (localPort === undefined) this.close();
    else this.local = { address, port: fromTcp(this.held.local).port };
  }

  resolveAddress(remote: SocketAddress, outcome: Outcome<ResolvedRoute>): void {
    try {
      const { source, destination } = routeTo(this.profile, remote.address, this.address);
      this.route = {
        local: { address: source, port: this.local?.port ?? 0 },
        remote: { address: destination, port: remote.port },
      };
      outcome.succeeded(this.route);
    } catch (cause) {
      outcome.failed(unreachableBecause(cause));
    }
  }

  resolveRoute(typeOfService: number | undefined, outcome: Outcome<ResolvedRoute>): void {
    this.typeOfService = typeOfService;
    outcome.succeeded(this.route as ResolvedRoute);
  }

  /** Releases the port, and returns the parameters with which a connection follows this route. */
  takeRoute(): DialParameters {
    this.close();
    const { address } = (this.route as ResolvedRoute).local;
    return {
      localAddress: address,
      localPort: this.local?.port,
      typeOfService: this.typeOfService,
    };
  }

  close(): void {
    this.held?.close();
  }
}
