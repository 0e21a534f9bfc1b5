import { isObservable, type Observable } from 'rxjs';
import type { SocketAddress } from '../../dat/index.js';
import { WAIT_OPTIONS } from '../../runtime/pending.js';
import { invalidParameter, readOptions } from '../../support/arguments.js';
import { checkTarget } from '../../support/connection-options.js';
import type { ConnectOptions } from '../channel/index.js';
import { Client, openBalancer } from './client.js';
import { type Feed, iterateFeed, observeFeed } from './item-queue.js';
import { CHANNEL_OPTIONS } from './options.js';
import { type MapOptions, PoolMap } from './pool-map.js';
import type { CallName, Items, MapItemOf, ResultOf, UntypedService } from './types.js';
import type { ServerAddress, Upstream } from './upstream.js';

/** The options of `connect`, which apply to each server. */
export type PoolOptions = Omit<ConnectOptions, keyof ServerAddress>;

/** A client of several servers of one service. Each call goes to the one that has the fewest open. */
export class Pool<Service = UntypedService> extends Client<Service> {
  /**
   * On each subscription, calls a method for every item, and emits the results. An item whose server is
   * lost is sent to another, so a handler may run more than once for it. A handler's error ends the map.
   */
  map$<Name extends CallName<Service>>(
    method: Name,
    items: Items<MapItemOf<Service[Name]>>,
    options?: MapOptions,
  ): Observable<ResultOf<Service[Name]>>;
  map$(method: string, items: Items<unknown>, options: MapOptions = {}): Observable<unknown> {
    return observeFeed(() => this.openMap(method, items, options));
  }

  /** Like `map$`, for `for await`. Items are pulled only as the loop takes results. */
  map<Name extends CallName<Service>>(
    method: Name,
    items: Items<MapItemOf<Service[Name]>>,
    options?: MapOptions,
  ): AsyncIterableIterator<ResultOf<Service[Name]>, undefined>;
  map(
    method: string,
    items: Items<unknown>,
    options: MapOptions = {},
  ): AsyncIterableIterator<unknown, undefined> {
    return iterateFeed(() => this.openMap(method, items, options));
  }

  /**
   * Adds a server, unless the pool has it. Resolves with whether it is connected after one attempt. If
   * it is not, the pool keeps trying.
   */
  async add(server: ServerAddress): Promise<boolean> {
    const { balancer } = this;
    const address = readAddress(server);
    if (balancer.error !== undefined) throw balancer.error;
    const upstream = this.find(address) ?? balancer.add(address);
    await upstream.firstAttempt.promise;
    return upstream.connection !== undefined;
  }

  /** Sends a server no more calls. Resolves once its open calls and streams have ended. */
  async remove(server: ServerAddress): Promise<void> {
    const upstream = this.find(readAddress(server));
    if (upstream !== undefined) await this.balancer.remove(upstream);
  }

  private find(wanted: ServerAddress): Upstream | undefined {
    return this.balancer.upstreams.find(({ address }) => keyOf(address) === keyOf(wanted));
  }

  private openMap(method: string, items: Items<unknown>, options: MapOptions): Feed {
    const isIterable = Symbol.iterator in Object(items) || Symbol.asyncIterator in Object(items);
    if (isIterable || isObservable(items))
      return new PoolMap(this.balancer, method, items, options);
    throw invalidParameter('items', 'an iterable, an async iterable or an Observable', items);
  }
}

const keyOf = ({ host = '127.0.0.1', port }: ServerAddress): string => `${host} ${port}`;

/** A `Server`, or its `local`, names its host as `address`. */
const isLocalAddress = (server: ServerAddress): server is SocketAddress =>
  'address' in Object(server) && server.host === undefined;

function readAddress(server: ServerAddress): ServerAddress {
  const { host, port } = isLocalAddress(server)
    ? { host: server.address, port: server.port }
    : readOptions('a server', server, ['host', 'port']);
  checkTarget({ host, port });
  return { host, port };
}

/**
 * Connects to several servers of one service. It fails only if none of them answers, and keeps trying the
 * others. The list may be empty, for servers to be added later.
 */
export async function connectPool<Service = UntypedService>(
  servers: readonly ServerAddress[],
  options: PoolOptions = {},
): Promise<Pool<Service>> {
  if (!Array.isArray(servers)) throw invalidParameter('servers', 'an array', servers);
  const addresses = new Map(servers.map(readAddress).map((address) => [keyOf(address), address]));
  options = readOptions('connectPool', options, [...CHANNEL_OPTIONS, ...WAIT_OPTIONS]);
  return new Pool(await openBalancer([...addresses.values()], options));
}
