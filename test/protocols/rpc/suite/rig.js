/** What a check of the suite is given: servers, clients and pools on one adapter, closed after it. */
import assert from 'node:assert/strict';
import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { setImmediate as turn } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import { Observable } from 'rxjs';
import { connect, connectPool, serve } from 'udapl/rpc';
import { Rig as ChannelRig } from '../../channel/suite/rig.js';

export { assertBytes, collect, KiB, MiB } from '../../channel/suite/rig.js';

export const ABORTED = { code: 'DAT_ABORT' };
export const BAD = { code: 'DAT_INVALID_PARAMETER' };
export const LOST = { code: /^DAT_CONNECTION_EVENT_(BROKEN|DISCONNECTED)$/ };
export const STALE = { code: 'DAT_INVALID_HANDLE' };
export const TIMED_OUT = { code: 'DAT_TIMEOUT_EXPIRED' };
export const TOO_LONG = { code: 'DAT_LENGTH_ERROR' };

export const echo = (value) => value;

/** A handler whose calls wait in `calls`, until the check settles each. */
export function heldCalls() {
  const calls = [];
  const hold = (input, { signal, peer }) =>
    new Promise((resolve, reject) => calls.push({ input, signal, peer, resolve, reject }));
  return { calls, hold };
}

/** An async iterable of `itemAt(0)`, `itemAt(1)` and so on, which records what is asked of it. */
export function counter(length = Infinity, itemAt = echo) {
  return {
    pulled: 0,
    hasEnded: false,
    async *[Symbol.asyncIterator]() {
      try {
        while (this.pulled < length) yield itemAt(this.pulled++);
      } finally {
        this.hasEnded = true;
      }
    },
  };
}

/** An Observable that never emits by itself, and lists its `subscribers`. */
export function watched() {
  const subscribers = [];
  const items$ = new Observable((subscriber) => void subscribers.push(subscriber));
  return { items$, subscribers };
}

/** Reads a stream to its end, and returns its `items` and the `error`, if it failed. */
export async function drain(stream) {
  const items = [];
  try {
    for await (const item of stream) items.push(item);
    return { items, error: undefined };
  } catch (error) {
    return { items, error };
  }
}

export async function takeFrom(iterator, count) {
  const items = [];
  while (items.length < count) items.push((await iterator.next()).value);
  return items;
}

/** Makes calls that follow all earlier frames, and then the frames that those have caused. */
export async function settle(client) {
  for (let i = 0; i < 3; i++) await client.call('echo').then(() => turn());
}

export async function assertNeverBroke(rig, client) {
  await settle(client);
  const { broken, disconnected } = rig.adapter.counters();
  assert.deepEqual({ broken, disconnected }, { broken: 0, disconnected: 0 });
}

export class Rig extends ChannelRig {
  programs = fileURLToPath(new URL('programs.js', import.meta.url));
  #clients = [];
  #servers = [];

  static run(target, check) {
    return super.run(target, async (rig) => {
      try {
        await check(rig);
      } finally {
        await Promise.all(rig.#clients.map((client) => client.close()));
        await Promise.all(rig.#servers.map((server) => server.close()));
      }
    });
  }

  /** How many memory regions are registered, on both sides. */
  get regions() {
    return this.adapter.resources()['local-region'];
  }

  /** Calls `action` after the check. */
  defer(action) {
    this.own({ [Symbol.dispose]: action });
  }

  async serve(service, options) {
    const server = await serve(service, { adapter: this.adapter, ...options });
    this.#servers.push(server);
    return server;
  }

  async client({ port }, options) {
    const client = await connect({ adapter: this.adapter, port, ...options });
    this.#clients.push(client);
    return client;
  }

  async pool(servers, options) {
    const addresses = servers.map(({ port }) => ({ port }));
    const pool = await connectPool(addresses, { adapter: this.adapter, ...options });
    this.#clients.push(pool);
    return pool;
  }

  /** Serves these methods and `echo`, and connects a client. */
  async open(methods, serverOptions, clientOptions) {
    const server = await this.serve({ echo, ...methods }, serverOptions);
    return { server, client: await this.client(server, clientOptions) };
  }

  /** Returns a function that counts the bytes moved by the endpoints that are opened from now on. */
  meterTraffic() {
    const resources = [];
    const onOpen = ({ resource }) => resources.push(resource);
    subscribe('udapl:open', onOpen);
    this.defer(() => unsubscribe('udapl:open', onOpen));
    return () =>
      resources
        .filter((resource) => 'postRead' in resource)
        .map((endpoint) => endpoint.counters())
        .reduce((sum, { bytesSent, bytesRead }) => sum + bytesSent + bytesRead, 0);
  }
}
