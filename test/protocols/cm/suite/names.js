/** Names with several addresses. These cases need all of loopback, and so `soft`. */
import assert from 'node:assert/strict';
import { createSocket } from 'node:dgram';
import dns from 'node:dns/promises';
import { once } from 'node:events';
import { syncBuiltinESMExports } from 'node:module';
import { createServer, isIP } from 'node:net';
import { failureOf, range } from '../../../helpers.js';
import { history, read, text } from './world.js';

/** A name that has these addresses until the world closes. */
export function nameFor(w, addresses) {
  const { lookup } = dns;
  const use = (replacement) => {
    dns.lookup = replacement;
    syncBuiltinESMExports();
  };
  use(async () => addresses.map((address) => ({ address, family: isIP(address) })));
  w.keep({ close: () => use(lookup) });
  return 'several.test';
}

async function acceptingAt(w, host, space) {
  const { listener, target } = await w.listener(space, { host });
  const requests = [];
  listener.requests$.subscribe((request) => {
    requests.push(w.adopt(request));
    void request.accept();
  });
  return { port: target.port, requests };
}

/** Takes connections and lookups, and answers none. */
async function silenceAt(w, portSpace, address, port) {
  const server =
    portSpace === 'udp'
      ? createSocket('udp4').bind(port, address)
      : createServer((socket) => socket.on('error', () => undefined).resume());
  if (portSpace === 'tcp') server.listen(port, address);
  await once(w.keep(server), 'listening');
}

function casesFor(portSpace) {
  const space = { portSpace };
  const cases = {
    async 'a name reaches a server on any of its addresses, in one call or step by step'(w) {
      const addresses = ['127.0.0.1', '::1', '127.0.0.2'];
      const host = nameFor(w, addresses);
      for (const address of addresses) {
        const { port, requests } = await acceptingAt(w, address, space);
        const direct = w.id(space);
        const stepwise = w.id(space);
        await direct.connect({ host, port, privateData: text('knock') });
        await stepwise.resolveAddress({ host, port });
        await stepwise.resolveRoute();
        await stepwise.connect({ privateData: text('knock') });
        assert.deepEqual(
          requests.map(({ privateData }) => read(privateData)),
          ['knock', 'knock'],
        );
        for (const id of [direct, stepwise]) {
          assert.deepEqual([id.remote, id.route.remote], Array(2).fill({ address, port }));
          assert.deepEqual(await history(id), [
            'address-resolved',
            'route-resolved',
            'established',
          ]);
        }
      }
    },

    async 'a bound id keeps its port, and passes over addresses that it cannot reach'(w) {
      const host = nameFor(w, ['127.0.0.2', '::1', '127.0.0.3']);
      const { port, requests } = await acceptingAt(w, '127.0.0.3', space);
      const client = w.id(space);
      const local = await client.bind({ host: w.host });
      await client.connect({ host, port });
      assert.deepEqual(requests[0].remote, local);
    },

    async 'a failure names each address, and has the reason of the one that got furthest'(w) {
      const host = nameFor(w, ['127.0.0.1', '::1']);
      const { listener, target } = await w.listener(space);
      await listener.close();
      const client = w.id(space);
      await client.bind({ host: w.host });
      const error = await failureOf(client.connect({ host, port: target.port }));
      assert.match(error.message, /127\.0\.0\.1.*refused.*::1/);
      assert.deepEqual([error.reason, client.error], ['non-peer-rejected', error]);
      assert.equal((await history(client)).at(-1), 'rejected');
    },

    async 'a rejection is final'(w) {
      // Not 127.0.0.1, where another test may hold the port that is free at the other address.
      const host = nameFor(w, ['127.0.0.2', '127.0.0.3']);
      const { port, requests } = await acceptingAt(w, '127.0.0.3', space);
      const { listener } = await w.listener(space, { host: '127.0.0.2', port });
      listener.requests$.subscribe((request) => void request.reject());
      await assert.rejects(w.id(space).connect({ host, port }), { reason: 'peer-rejected' });
      assert.equal(requests.length, 0);
    },

    async 'a silent address takes only its share of the timeout'(w) {
      const host = nameFor(
        w,
        range(30).map((index) => `127.0.0.${index + 2}`),
      );
      const { port } = await acceptingAt(w, '127.0.0.3', space);
      await silenceAt(w, portSpace, '127.0.0.2', port);
      const client = w.id(space);
      await client.connect({ host, port });
      assert.equal(client.remote.address, '127.0.0.3');
    },
  };
  return Object.fromEntries(
    Object.entries(cases).map(([title, check]) => [`${portSpace}: ${title}`, check]),
  );
}

export const connectionNameCases = {
  ...casesFor('tcp'),

  async 'receives that were posted first serve the address that answers'(w) {
    const host = nameFor(w, ['127.0.0.1', '::1']);
    for (const address of ['127.0.0.1', '::1']) {
      const { listener, target } = await w.listener({}, { host: address });
      const client = w.id();
      await client.resolveAddress({ ...target, host });
      await client.resolveRoute();
      const inbox = w.memory(client, 8);
      const serve = async () => {
        const server = await w.request(listener);
        await server.accept();
        await server.endpoint.send(w.memory(server, 'hello'));
      };
      await Promise.all([client.connect(), client.endpoint.receive(inbox), serve()]);
      assert.deepEqual([client.remote.address, client.route.remote.address], [address, address]);
      assert.equal(read(inbox.bytes), 'hello');
    }
  },

  async 'a disconnect ends an attempt that has further addresses'(w) {
    const host = nameFor(w, ['127.0.0.1', '::1']);
    const { port, requests } = await acceptingAt(w, '::1');
    const client = w.id();
    await client.resolveAddress({ host, port });
    await client.resolveRoute();
    const connected = client.connect();
    assert.equal(await client.disconnect(), 'disconnected');
    await assert.rejects(connected, { reason: 'disconnected' });
    assert.deepEqual([client.state, requests.length], ['failed', 0]);
  },
};

export const datagramNameCases = {
  ...casesFor('udp'),

  async 'a lookup passes over an address that its endpoint could not send to'(w) {
    const host = nameFor(w, ['127.0.0.1', '::1']);
    const { port, requests } = await acceptingAt(w, '::1', { portSpace: 'udp' });
    const client = w.udp();
    await client.resolveAddress({ host, port });
    client.createEndpoint();
    await assert.rejects(client.connect(), /endpoint is at 127\.0\.0\.1/);
    assert.equal(requests.length, 0);
  },
};
