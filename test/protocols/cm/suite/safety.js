/** What peers, getters and the host's async context must not be able to do to an id on `soft`. */
import assert from 'node:assert/strict';
import { AsyncLocalStorage } from 'node:async_hooks';
import { setImmediate as turn } from 'node:timers/promises';
import { DatError } from 'udapl';
import { describeFull } from '../../../../dist/support/server-full.js';
import { failureOf, range, until } from '../../../helpers.js';
import { detach, shrunk } from '../../../hostile.js';
import { read, text } from './world.js';

const fullOf = (shortage) => (error) =>
  error.reason === 'peer-rejected' &&
  (describeFull(error.privateData) ?? error.message).includes(`the server is full: ${shortage}`);
const FULL = fullOf('its backlog');

/** Options whose every value can be read only once. */
function readOnce(values) {
  const unread = new Set(Object.keys(values));
  return new Proxy(values, {
    get(_, name) {
      assert.ok(!(name in values) || unread.delete(name), `${name} was read twice`);
      return values[name];
    },
  });
}

export function safetyCases(portSpace) {
  const space = { portSpace };
  const connectFrom = async (w, host, target) => {
    const id = w.id(space);
    await id.bind({ host });
    return id.connect(target);
  };
  const cases = {
    async 'a full backlog says so, and makes room for a source that has fewer'(w) {
      const { listener, target } = await w.listener(space, { backlog: 3 });
      const requests = [];
      listener.requests$.subscribe((request) => requests.push(w.adopt(request)));
      const flood = [];
      for (const index of range(3)) {
        flood.push(failureOf(connectFrom(w, '127.0.0.2', target)));
        await until(() => requests.length > index);
      }
      await assert.rejects(connectFrom(w, '127.0.0.2', target), FULL);

      const other = connectFrom(w, '127.0.0.3', target);
      await Promise.race([other, until(() => requests.length === 4)]);
      assert.ok(FULL(await flood[0]));
      await assert.rejects(connectFrom(w, '127.0.0.3', target), FULL);
      await Promise.all([requests[3].accept(), other]);

      // The server may be preparing to accept the request that made way.
      const receive = requests[0].endpoint.receive(w.memory(requests[0], 8));
      await assert.rejects(requests[0].accept(), { code: 'DAT_TIMEOUT_EXPIRED', message: /full/ });
      await assert.rejects(receive, { status: 'flushed' });
      assert.equal(requests[0].state, 'closed');
      await Promise.all(requests.map((request) => request.close()));
      await Promise.all(flood);
    },

    async 'each option is read once'(w) {
      const wait = { timeout: 60_000, signal: new AbortController().signal };
      const listener = w.id(readOnce({ portSpace, adapter: 'soft' }));
      const { port } = await listener.listen(readOnce({ host: 'localhost', backlog: 2, ...wait }));
      const client = w.id(space);
      await client.bind(readOnce({ host: w.host, port: 0, ...wait }));
      await client.resolveAddress(readOnce({ host: w.host, port, ...wait }));
      await client.resolveRoute(readOnce({ typeOfService: 0, ...wait }));
      const connected = client.connect(readOnce({ privateData: text('knock'), ...wait }));
      await (await w.request(listener)).accept(readOnce({ privateData: text('come in') }));
      assert.equal(read((await connected).privateData), 'come in');
      if (portSpace === 'tcp') await client.disconnect(readOnce({ abrupt: true, ...wait }));
      else await client.join(w.group(), readOnce({ sendOnly: true, ...wait }));
    },

    async 'an answer from the getter of an answer stands, and the outer one is refused'(w) {
      for (const outer of ['accept', 'reject']) {
        const { server, connected } = await w.knock(space);
        let inner;
        const options = {
          get privateData() {
            inner ??= server.accept({ privateData: text('inner') });
            return text('outer');
          },
        };
        await assert.rejects(server[outer](options), { code: 'DAT_INVALID_STATE' });
        await inner;
        assert.deepEqual(
          [read((await connected).privateData), server.state],
          ['inner', 'connected'],
        );
      }
    },

    async 'a getter that closes the id or its adapter leaves it closed, holding nothing'(w) {
      for (const close of [(id) => id.close(), (id) => id.adapter.close()]) {
        for (const call of ['accept', 'createEndpoint']) {
          const { server } = await w.knock(space);
          const name = call === 'createEndpoint' ? 'maxReceives' : 'privateData';
          const get = () => void (server.isOpen && close(server));
          const options = Object.defineProperty({}, name, { get, enumerable: true });
          await assert.rejects(async () => server[call](options), { code: 'DAT_INVALID_HANDLE' });
          await turn();
          assert.equal(server.state, 'closed');
        }
      }
    },

    async 'private data that is detached or has shrunk is refused, and changes nothing'(w) {
      const { target, server, connected } = await w.knock(space);
      const client = w.id(space);
      const views = [new Uint8Array(8), new DataView(new ArrayBuffer(8))].map(detach);
      for (const privateData of [...views, shrunk(Uint8Array, 8, 4)]) {
        for (const call of [
          client.connect({ ...target, privateData }),
          server.accept({ privateData }),
          server.reject({ privateData }),
        ]) {
          await assert.rejects(call, { code: 'DAT_INVALID_PARAMETER' });
        }
      }
      assert.equal(client.state, 'idle');
      await Promise.all([server.accept(), connected]);
    },

    async 'private data that is delivered shares its memory with nothing'(w) {
      for (const framePrivateData of [false, true]) {
        const options = { portSpace, framePrivateData };
        const accepted = await w.knock(options);
        const refused = await w.knock(options);
        await refused.server.close();
        await accepted.server.accept();
        const all = [
          w.id(options),
          w.id(options),
          accepted.server,
          await accepted.connected,
          await failureOf(refused.connected),
        ].map(({ privateData }) => privateData);
        assert.equal(new Set(all.map(({ buffer }) => buffer)).size, all.length);
        for (const data of all) assert.equal(data.buffer.byteLength, data.length);
      }
    },

    async 'a server that cannot make an endpoint, and does not look, refuses as full'(w) {
      const { server, connected } = await w.knock(space);
      const { zone } = server;
      const shortage = new DatError('DAT_INSUFFICIENT_RESOURCES', 'no descriptors');
      zone.createEndpoint = zone.createDatagramEndpoint = () => {
        throw shortage;
      };
      try {
        void server.accept();
      } finally {
        delete zone.createEndpoint;
        delete zone.createDatagramEndpoint;
      }
      await assert.rejects(connected, fullOf('it has run out'));
      assert.deepEqual([server.state, server.error], ['closed', shortage]);
    },

    async 'each subscriber keeps its async context'(w) {
      const storage = new AsyncLocalStorage();
      const { listener, target } = await w.listener(space);
      const client = w.id(space);
      const seen = [];
      const watch = (name, stream) =>
        storage.run(name, () => stream.forEach(() => seen.push([name, storage.getStore()])));
      const ends = [
        watch('requests', listener.requests$),
        watch('listener', listener.events$),
        watch('client', client.events$),
      ];
      listener.requests$.subscribe((request) => void w.adopt(request).accept());
      await storage.run('caller', () => client.connect(target));
      await Promise.all([client.close(), listener.close(), ...ends]);
      storage.disable();
      assert.equal(seen.length, 5);
      for (const [name, store] of seen) assert.equal(store, name);
    },
  };
  return Object.fromEntries(
    Object.entries(cases).map(([title, check]) => [`${portSpace}: ${title}`, check]),
  );
}
