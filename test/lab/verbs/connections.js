/** Making, refusing and ending connections. */
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { createServer } from 'node:net';
import { setImmediate as nextImmediate, setTimeout as sleep } from 'node:timers/promises';
import { firstValueFrom } from 'rxjs';
import { openAdapter } from 'udapl';
import { ibvQpAttr } from '../../../dist/ffi/rdma/verbs-structs.js';
import { connect, failureOf, pattern, until } from '../../helpers.js';
import { connectedPair, DEVICES, onDevice, onEach } from './support.js';

const IBV_QP_MIN_RNR_TIMER = 1 << 15;

/** Asserts a client's `maxReadsOut` for each `[maxReadsIn, maxReadsOut]` of its server. */
async function assertAgreedReads({ pz, address }, serverZone, depths) {
  const point = serverZone.adapter.listen();
  for (const [maxReadsIn, maxReadsOut] of depths) {
    const client = pz.createEndpoint({ maxReadsIn: 8, maxReadsOut: 8 });
    const connecting = client.connect({ host: address, port: point.port });
    const request = await firstValueFrom(point.requests$);
    const server = serverZone.createEndpoint({ maxReadsIn, maxReadsOut });
    await Promise.all([connecting, request.accept(server)]);
    assert.equal(client.attributes.maxReadsOut, maxReadsIn);
  }
}

const UNEVEN_DEPTHS = [
  [0, 8],
  [3, 8],
  [8, 1],
  [8, 0],
];

export default {
  'rxe0: a client issues as many reads as its server serves': onDevice('rxe0', (device) =>
    assertAgreedReads(device, device.pz, UNEVEN_DEPTHS),
  ),

  // A server on siw would raise its own depth to the client's.
  'siw0: a client issues as many reads as its server serves': onDevice('siw0', async (device) => {
    const soft = openAdapter('soft', { address: device.address });
    try {
      await assertAgreedReads(device, soft.createProtectionZone(), UNEVEN_DEPTHS);
    } finally {
      soft.close();
    }
  }),

  ...onEach(['rxe0', 'siw0'], {
    async 'private data of the greatest length goes both ways'({ ia, pz, address }) {
      const limits = ia.attributes.maxPrivateData;
      const point = ia.listen();
      const client = pz.createEndpoint();
      const connecting = client.connect({ port: point.port, privateData: pattern(limits.connect) });
      const request = await firstValueFrom(point.requests$);
      assert.deepEqual(request.privateData, pattern(limits.connect));
      await request.accept(pz.createEndpoint(), { privateData: pattern(limits.accept) });
      assert.deepEqual((await connecting).privateData, pattern(limits.accept));
      assert.deepEqual(client.remote, { address, port: point.port });
    },

    async 'rejected, nobody listening and unreachable are told apart'({ ia, pz, absent, address }) {
      const privateData = pattern(ia.attributes.maxPrivateData.reject);
      const attempt = (options) => failureOf(pz.createEndpoint().connect(options));
      const point = ia.listen();
      const { port } = point;
      const unreachable = attempt({ host: absent, port });
      point.requests$.subscribe((request) => request.reject({ privateData }));
      const rejected = await attempt({ port });
      assert.deepEqual([rejected.reason, rejected.privateData], ['peer-rejected', privateData]);
      point.close();
      assert.equal((await attempt({ port })).reason, 'non-peer-rejected');
      assert.equal((await unreachable).reason, 'unreachable');
      assert.ok((await unreachable).message.includes(address));
    },

    async 'an unanswered attempt times out, and closes without blocking'({ ia, name }) {
      const point = ia.listen();
      const other = openAdapter(name);
      const client = other.createProtectionZone().createEndpoint();
      const attempt = failureOf(client.connect({ port: point.port, timeout: 1500 }));
      const request = await firstValueFrom(point.requests$);
      assert.equal((await attempt).reason, 'timed-out');
      other.close();
      // A close that waited for siw's own timeout would have left nothing to accept, or reject.
      const server = ia.createProtectionZone().createEndpoint();
      const outcome = await request.accept(server).then(
        () => server.closed,
        (error) => error.reason,
      );
      assert.equal(outcome, name === 'siw0' ? 'disconnected' : 'accept-error');
    },

    async 'either side, or both, can disconnect'({ pz }) {
      const lmr = pz.allocate(8);
      for (const leavers of [[0], [1], [0, 1]]) {
        for (const abrupt of [false, true]) {
          const pair = await connectedPair(pz);
          const receives = pair.map((endpoint) => failureOf(endpoint.receive(lmr)));
          for (const side of leavers) pair[side].disconnect({ abrupt });
          for (const endpoint of pair) assert.equal(await endpoint.closed, 'disconnected');
          for (const receive of receives) assert.equal((await receive).status, 'flushed');
        }
      }
    },

    async 'a message too long for its receive breaks the connection'({ pz }) {
      const [client, server] = await connectedPair(pz);
      const receive = failureOf(server.receive(pz.allocate(8)));
      client.send(pz.allocate(9)).catch(() => {});
      assert.equal((await receive).status, 'local-length');
      assert.equal(await server.closed, 'broken');
      await client.closed;
    },

    async 'the target of a forbidden write learns of it'({ pz }) {
      const [client, server] = await connectedPair(pz);
      const target = pz.allocate(8, { access: ['remote-read'] });
      client.write(pz.register(pattern(8)), target.remote()).catch(() => {});
      assert.equal(await server.closed, 'broken');
      await client.closed;
      assert.deepEqual(target.bytes, new Uint8Array(8));
    },

    async 'a port in use and a foreign address are told apart'({ ia, absent }) {
      const { port } = ia.listen();
      for (const host of [undefined, '0.0.0.0']) {
        assert.throws(() => ia.listen({ host, port }), { code: 'DAT_CONN_QUAL_IN_USE' });
      }
      const other = Object.values(DEVICES).find(({ address }) => address !== ia.attributes.address);
      for (const host of [absent, other.address]) {
        assert.throws(() => ia.listen({ host }), { code: 'DAT_INVALID_ADDRESS' });
      }
    },

    async 'wildcard and loopback listeners serve this host'({ pz }) {
      for (const listenOn of ['0.0.0.0', '127.0.0.1']) {
        const client = pz.createEndpoint();
        await connect(client, pz.createEndpoint(), { listenOn });
        assert.equal(client.state, 'connected');
      }
    },

    'a connection is made, used and ended with no event loop'({ ia, pz }) {
      const events = ia.createEventDispatcher();
      const next = () => {
        const deadline = Date.now() + 20_000;
        while (events.length === 0 && Date.now() < deadline) ia.progress();
        return events.dequeue();
      };
      const options = { requests: events, receives: events, connection: events };
      const client = pz.createEndpoint(options);
      const server = pz.createEndpoint(options);
      const sink = pz.allocate(8);
      server.postReceive(sink);
      client.connect({ port: ia.listen({ requests: events }).port });
      next().request.accept(server);
      assert.deepEqual([next().type, next().type], ['established', 'established']);
      client.postSend(pz.register(pattern(8)));
      assert.deepEqual([next().status, next().status], ['success', 'success']);
      assert.deepEqual(sink.bytes, pattern(8));
      client.disconnect();
      assert.deepEqual([next().type, next().type], ['disconnected', 'disconnected']);
    },

    async 'handlers can throw, and close what called them'({ ia, pz }) {
      const connection = ia.createEventDispatcher();
      const receives = ia.createEventDispatcher();
      const [client, server] = await connectedPair(pz, {}, { connection, receives });
      const thrown = new Promise((resolve) => process.setUncaughtExceptionCaptureCallback(resolve));
      receives.events$.subscribe(() => assert.fail('from a handler'));
      connection.events$.subscribe(({ type }) => type === 'disconnected' && server.close());
      server.postReceive(pz.allocate(8));
      await client.send(pz.allocate(8));
      assert.equal((await thrown).message, 'from a handler');
      process.setUncaughtExceptionCaptureCallback(null);
      await client.disconnect();
      await until(() => ia.resources().endpoint === 1);
    },
  }),

  'a wildcard listener rejects what comes through another device': onDevice(
    'rxe0',
    async ({ ia }) => {
      const { port } = ia.listen({ host: '0.0.0.0' });
      await onDevice('siw0', async ({ pz }) => {
        assert.equal(
          (await failureOf(pz.createEndpoint().connect({ port }))).reason,
          'peer-rejected',
        );
      })();
      assert.equal(ia.counters().requests, 0);
    },
  ),

  'rxe0: routable and link-local IPv6 connect': onDevice('rxe0', async ({ pz }) => {
    const linkLocal = 'fe80::5054:ff:fe00:1';
    for (const host of ['2001:db8::1', linkLocal]) {
      const client = pz.createEndpoint();
      await connect(client, pz.createEndpoint(), { listenOn: host, host });
      assert.equal(client.local.address.split('%')[0], host);
    }
  }),

  'siw0: a silent TCP listener does not hold the thread': onDevice(
    'siw0',
    async ({ pz, address }) => {
      const silent = createServer().listen(0, address);
      await once(silent, 'listening');
      const client = pz.createEndpoint();
      const attempt = failureOf(client.connect({ port: silent.address().port }));
      const [socket] = await once(silent, 'connection');
      socket.on('error', () => {}).resume();
      client.close();
      await attempt;
      await sleep(200);
      await nextImmediate();
      assert.equal(
        socket.readableEnded || socket.destroyed,
        false,
        'the close waited for the kernel',
      );
      socket.destroy();
      silent.close();
    },
  ),

  'rxe0: both ends ask for a short wait when they have no receive': onDevice(
    'rxe0',
    async ({ pz }) => {
      for (const { queues } of await connectedPair(pz)) {
        const attributes = queues.queuePair.native.query(IBV_QP_MIN_RNR_TIMER);
        // 12 stands for 0.64 ms, and rdma_cm's own 0 for 655 ms.
        assert.equal(attributes.getUint8(ibvQpAttr.at.min_rnr_timer), 12);
      }
    },
  ),
};
