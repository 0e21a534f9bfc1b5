import assert from 'node:assert/strict';
import { openAdapter } from 'udapl';
import { failureOf } from '../../../helpers.js';
import { history, nextEvent, read, text } from './world.js';

export default {
  async 'each step has its state, its event and its result'(w) {
    const { listener, target } = await w.listener();
    const client = w.id();
    const states = [client.state];
    const step = async (promise) => {
      states.push(client.state);
      const result = await promise;
      states.push(client.state);
      return result;
    };
    const address = await step(client.resolveAddress(target));
    assert.deepEqual(address.remote, { address: w.host, port: target.port });
    const route = await step(client.resolveRoute());
    assert.deepEqual([route.adapter, route.devicePort], [w.adapter, 1]);
    assert.equal(route.local.address, w.host);

    const connected = step(client.connect({ privateData: text('knock') }));
    const server = await w.request(listener);
    assert.deepEqual([server.state, read(server.privateData)], ['requested', 'knock']);
    const accepted = server.accept({ privateData: text('come in') });
    assert.equal(server.state, 'accepting');
    assert.equal(read((await connected).privateData), 'come in');
    assert.equal((await accepted).privateData.length, 0);
    assert.equal(client.endpoint.link, w.link);
    assert.deepEqual([server.remote, server.local], [client.local, client.remote]);
    await w.exchange(client, server);
    await w.exchange(server, client);

    assert.equal(await step(client.disconnect()), 'disconnected');
    assert.deepEqual(states, [
      'idle',
      'resolving-address',
      'address-resolved',
      'resolving-route',
      'route-resolved',
      'connecting',
      'connected',
      'disconnecting',
      'disconnected',
    ]);
    await server.endpoint.closed;
    const ends = ['established', 'disconnected'];
    assert.deepEqual(await history(client), ['address-resolved', 'route-resolved', ...ends]);
    assert.deepEqual(await history(server), ends);
    assert.deepEqual([client.state, client.error], ['closed', undefined]);
  },

  async 'a route has the GIDs and the path, where the transport has any'(w) {
    const { client, server } = await w.knock({}, { typeOfService: 0x20 });
    for (const { route } of [client, server]) {
      if (w.link !== 'roce') {
        assert.deepEqual(Object.keys(route), ['adapter', 'devicePort', 'local', 'remote']);
        continue;
      }
      assert.deepEqual([route.sourceGid, route.destinationGid], [w.host, w.host]);
      assert.equal(route.partitionKey, 0xffff);
      assert.deepEqual([route.path.mtu, route.path.trafficClass], [4096, 0x20]);
    }
  },

  async 'a call in the wrong state names both states, and changes nothing'(w) {
    const { client, listener, target } = await w.pair();
    const idle = w.id();
    for (const [id, call, options] of [
      [idle, 'resolveRoute'],
      [idle, 'connect'],
      [idle, 'accept'],
      [idle, 'reject'],
      [idle, 'disconnect'],
      [listener, 'listen'],
      [listener, 'resolveAddress', target],
      [client, 'bind'],
      [client, 'connect', target],
    ]) {
      const { state } = id;
      const message = new RegExp(`needs an id that is '.*, not '${state}'`);
      await assert.rejects(id[call](options), { code: 'DAT_INVALID_STATE', message });
      assert.equal(id.state, state);
    }
  },

  async 'a bound id connects from its port, which nobody else can take'(w) {
    for (const host of [w.host, '0.0.0.0']) {
      const { listener, target } = await w.listener();
      const client = w.id();
      const { port } = await client.bind({ host });
      const rival = w.id();
      await assert.rejects(rival.bind({ host: w.host, port }), { code: 'DAT_CONN_QUAL_IN_USE' });
      assert.deepEqual([client.state, rival.state], ['bound', 'idle']);
      const connected = client.connect(target);
      const server = await w.request(listener);
      await Promise.all([server.accept(), connected]);
      assert.deepEqual(server.remote, { address: w.host, port });
    }
  },

  async 'IPv6 and host names connect'(w) {
    for (const [host, address] of w.otherHosts) {
      const { client, server, connected } = await w.knock({}, { host }, { host });
      await Promise.all([server.accept(), connected]);
      assert.equal(client.remote.address, address);
      await w.exchange(client, server);
    }
  },

  async 'receives posted before the connection take its first messages'(w) {
    const { listener, target } = await w.listener();
    const client = w.id({ adapter: w.adapter });
    const atClient = client.createEndpoint({ maxReceives: 1 }).receive(w.memory(client, 8));
    const connected = client.connect(target);
    const server = await w.request(listener);
    const atServer = server.endpoint.receive(w.memory(server, 8));
    // siw refuses a connection whose server sends before the client has read the reply.
    const serverMaySend = Promise.all([server.accept(), w.link === 'iwarp' && connected]);
    await Promise.all([
      serverMaySend.then(() => server.endpoint.send(w.memory(server, 'ab'))),
      connected.then(() => client.endpoint.send(w.memory(client, 'abc'))),
    ]);
    assert.deepEqual([(await atClient).length, (await atServer).length], [2, 3]);
  },

  async 'read depths reach the peer, whose endpoint matches them'(w) {
    const tuning = { retryCount: 3, rnrRetryCount: 6, ackTimeout: 500 };
    const { client, server, connected } = await w.knock(
      {},
      { ...tuning, maxReadsIn: 2, maxReadsOut: 5 },
    );
    assert.deepEqual(server.readDepths, { maxReadsIn: 5, maxReadsOut: 2 });
    await Promise.all([server.accept({ ...tuning, maxReadsOut: 1 }), connected]);
    const { maxReadsIn, maxReadsOut } = server.endpoint.attributes;
    assert.deepEqual([maxReadsIn, maxReadsOut], [5, 1]);
    assert.equal(client.endpoint.attributes.maxReadsOut, 5);
    const sink = w.memory(client, 4);
    await client.endpoint.read(sink, w.memory(server, 'data').remote());
    assert.equal(read(sink.bytes), 'data');
  },

  async 'rejected, nobody listening, unreachable and timed out are told apart'(w) {
    const refused = await w.knock();
    await refused.server.reject({ privateData: text('not today') });
    const silent = await w.listener();
    const vacant = await w.listener();
    await vacant.listener.close();

    const outcomes = [[await failureOf(refused.connected), refused.client]];
    for (const options of [vacant.target, { ...silent.target, timeout: 300 }]) {
      const client = w.id();
      outcomes.push([await failureOf(client.connect(options)), client]);
    }
    // No IPv4 address reaches an IPv6 one.
    const lost = w.id();
    await lost.bind({ host: w.host });
    outcomes.push([await failureOf(lost.connect({ host: w.otherFamily, port: 1 })), lost]);

    const told = [];
    for (const [error, id] of outcomes) {
      assert.deepEqual([id.state, id.error], ['failed', error]);
      await assert.rejects(id.connect(silent.target), /make a new one/);
      told.push([error.reason, error.step, (await history(id)).at(-1)]);
    }
    // A slow machine may spend the 300 ms on an earlier step.
    assert.equal(told.splice(2, 1)[0][0], 'timed-out');
    assert.deepEqual(told, [
      ['peer-rejected', undefined, 'rejected'],
      ['non-peer-rejected', undefined, 'rejected'],
      ['unreachable', 'address', 'address-error'],
    ]);
    assert.equal(read(outcomes[0][0].privateData), 'not today');
    assert.equal(outcomes[1][0].cause.code, 'ECONNREFUSED');
    assert.equal(refused.server.state, 'closed');
  },

  async 'a signal ends an attempt, and flushes its receives'(w) {
    const controller = new AbortController();
    const { client, connected } = await w.knock({}, { signal: controller.signal });
    const receive = client.endpoint.receive(w.memory(client, 8));
    controller.abort('enough');
    await assert.rejects(connected, { code: 'DAT_ABORT', cause: 'enough' });
    await assert.rejects(receive, { status: 'flushed' });
    assert.equal(client.state, 'failed');
  },

  async 'either side, or both, can disconnect or close, and each hears of it once'(w) {
    for (const end of [
      ({ client }) => client.disconnect(),
      ({ server }) => server.disconnect({ abrupt: true }),
      ({ client, server }) => Promise.all([client.disconnect(), server.disconnect()]),
      ({ client }) => client.endpoint.disconnect(),
      ({ server }) => server.endpoint.close(),
    ]) {
      const ends = await w.pair();
      const ids = [ends.client, ends.server];
      const receives = ids.map((id) => failureOf(id.endpoint.receive(w.memory(id, 8))));
      await end(ends);
      for (const [index, id] of ids.entries()) {
        assert.equal((await receives[index]).status, 'flushed');
        assert.deepEqual([id.state, await id.disconnect()], ['disconnected', 'disconnected']);
        assert.deepEqual((await history(id)).slice(-2), ['established', 'disconnected']);
      }
    }
  },

  async "closing the endpoint reaches a subscriber that never reads the id's state"(w) {
    const { client } = await w.pair();
    client.endpoint.close();
    assert.equal((await nextEvent(client, 'disconnected')).error, undefined);
  },

  async 'asynchronous disposal closes the id, and the peer is disconnected'(w) {
    const { client, server } = await w.pair();
    await client[Symbol.asyncDispose]();
    assert.deepEqual([client.state, client.endpoint.isOpen], ['closed', false]);
    await nextEvent(server, 'disconnected');
  },

  async 'a connection that breaks says why'(w) {
    const { client, server } = await w.pair();
    void failureOf(server.endpoint.receive(w.memory(server, 1)));
    void client.endpoint.send(w.memory(client, 64));
    const { error } = await nextEvent(server, 'disconnected');
    assert.deepEqual([error.reason, server.error], ['broken', error]);
  },

  async "ids share a zone, or use the caller's adapter and leave it open"(w) {
    const { client, server } = await w.pair();
    assert.equal(client.zone, server.zone);
    const region = w.memory(client, 'kept');
    await Promise.all([client.close(), server.close()]);
    assert.equal(read(region.bytes), 'kept');

    const adapter = w.keep(openAdapter(w.adapter));
    const zone = adapter.createProtectionZone();
    for (const options of [{ zone }, { adapter }]) {
      const ends = await w.pair(options);
      assert.equal(ends.server.adapter, adapter);
      assert.equal(ends.server.endpoint.zone === zone, 'zone' in options);
      await Promise.all([ends.client, ends.server, ends.listener].map((id) => id.close()));
    }
    const left = Object.entries(adapter.resources()).filter(([, count]) => count > 0);
    assert.deepEqual(left, [['protection-zone', 1]]);
  },
};
