/** What each case of the suite gets: ids for one kind of adapter, and a check that none leaks. */
import assert from 'node:assert/strict';
import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { setImmediate as turn } from 'node:timers/promises';
import { filter, firstValueFrom } from 'rxjs';
import { createId } from 'udapl/cm';

export const text = (string) => new TextEncoder().encode(string);

/** The text in private data or a payload, up to its padding. */
export const read = (bytes) => new TextDecoder().decode(bytes).replace(/\0+$/, '');

export const nextEvent = (id, type) =>
  firstValueFrom(id.events$.pipe(filter((event) => event.type === type)));

/** Closes the id, and returns the types of all the events that it had queued. */
export async function history(id) {
  const types = [];
  await id.close();
  await id.events$.forEach(({ type }) => types.push(type));
  return types;
}

export class World {
  #ids = [];
  #others = [];

  /** `target` has the `host` to use and the `adapter` and `link` that this must select. */
  constructor(target) {
    Object.assign(this, target);
  }

  id(options) {
    return this.adopt(createId(options));
  }

  udp(options) {
    return this.id({ portSpace: 'udp', ...options });
  }

  adopt(id) {
    this.#ids.push(id);
    return id;
  }

  /** Closes it after the ids. */
  keep(resource) {
    this.#others.push(resource);
    return resource;
  }

  /** Memory in the id's zone: of this size, or holding this text. */
  memory(id, content) {
    const bytes = typeof content === 'string' ? text(content) : new Uint8Array(content);
    const region = this.keep(id.zone.allocate(bytes.length, { access: ['remote-read'] }));
    region.bytes.set(bytes);
    return region;
  }

  async listener(idOptions, options) {
    const listener = this.id(idOptions);
    const { port } = await listener.listen({ host: this.host, ...options });
    return { listener, target: { host: this.host, port } };
  }

  async request(listener) {
    return this.adopt(await firstValueFrom(listener.requests$));
  }

  /** A client whose request has reached a new listener. */
  async knock(idOptions, connectOptions, listenOptions) {
    const { listener, target } = await this.listener(idOptions, listenOptions);
    const client = this.id(idOptions);
    const connected = client.connect({ ...target, ...connectOptions });
    connected.catch(() => undefined);
    return { listener, target, client, connected, server: await this.request(listener) };
  }

  async pair(idOptions) {
    const ends = await this.knock(idOptions);
    await Promise.all([ends.server.accept(), ends.connected]);
    return ends;
  }

  async exchange(from, to) {
    const sink = this.memory(to, 16);
    await Promise.all([to.endpoint.receive(sink), from.endpoint.send(this.memory(from, 'hello'))]);
    assert.equal(read(sink.bytes), 'hello');
  }

  /** A datagram id that has an address. */
  async socket(endpointOptions) {
    const id = this.udp();
    await id.bind({ host: this.host });
    id.createEndpoint(endpointOptions);
    return id;
  }

  async close() {
    for (const each of [...this.#ids, ...this.#others.reverse()]) await each.close();
    await turn();
  }
}

/** Runs a case, and fails it if a DAT object is still open once its ids have been closed. */
export async function runCase(check, target) {
  const open = new Set();
  const opened = ({ resource }) => open.add(resource);
  const closed = ({ resource }) => open.delete(resource);
  subscribe('udapl:open', opened);
  subscribe('udapl:close', closed);
  const world = new World(target);
  try {
    await check(world);
  } finally {
    await world.close();
    unsubscribe('udapl:open', opened);
    unsubscribe('udapl:close', closed);
  }
  assert.deepEqual(
    [...open].map(({ kind }) => kind),
    [],
  );
}
