import assert from 'node:assert/strict';
import { firstValueFrom } from 'rxjs';
import { breakEndpoint } from '../../faults.js';
import { type Case, onBothSides } from '../case.js';
import {
  assertPattern,
  expectEnd,
  expectEvents,
  expectQuiet,
  INVALID_STATE,
  numbered,
  postSlots,
  range,
  READ_WRITE,
} from '../checks.js';
import { sending } from '../passive-scripts.js';

export const endpoints: Case[] = [
  {
    name: 'modify changes depths and dispatchers, and keeps the posted receives',
    async client(side) {
      const { ep, evd: old } = side.posting({ maxReceives: 2 });
      const memory = side.zeros(24);
      for (const cookie of range(2)) ep.postReceive(memory.segment(8 * cookie, 8), { cookie });
      assert.throws(() => ep.modify({ maxReceives: 1 }), INVALID_STATE);
      const evd = side.dispatcher();
      ep.modify({ requests: evd, receives: evd, connection: evd, maxReceives: 3 });
      old.close();
      assert.equal(ep.attributes.maxReceives, 3);
      ep.postReceive(memory.segment(16), { cookie: 2 });
      await side.establish(ep);
      assert.throws(() => ep.modify({ maxRequests: 1 }), INVALID_STATE);
      await side.barrier();
      await expectEvents(evd, ['established', ...numbered('receive success', 3)]);
      assertPattern(memory.bytes, 1);
    },
    server: sending(3),
  },
  {
    name: 'modify moves an endpoint to another zone',
    async client(side) {
      const ep = side.endpoint();
      const zone = side.own(side.ia.createProtectionZone());
      ep.modify({ zone });
      await assert.rejects(ep.receive(side.zeros(8)), { code: 'DAT_PROTECTION_VIOLATION' });
      const received = ep.receive(side.own(zone.allocate(8)));
      await side.establish(ep);
      await side.barrier();
      assertPattern((await received).segment.bytes, 1);
    },
    server: sending(1),
  },
  {
    name: 'after a reset an endpoint connects again, however its last connection ended',
    ...onBothSides(async (side) => {
      const ep = side.endpoint();
      const endings: (() => unknown)[] = [
        () => ep.disconnect(),
        () => breakEndpoint(ep),
        () => ep.disconnect(),
      ];
      for (const [seed, end] of endings.entries()) {
        const received = ep.receive(side.zeros(100));
        ep.reset();
        await side.establish(ep);
        await ep.send(side.filled(100, seed));
        assertPattern((await received).segment.bytes, seed);
        await side.barrier();
        if (side.role === 'client') await end();
        await ep.closed;
        ep.reset();
        assert.deepEqual([ep.state, ep.error, ep.remote], ['unconnected', undefined, undefined]);
      }
    }),
  },
  {
    name: 'connectLike reaches the same service point',
    async client(side) {
      const first = side.endpoint();
      const second = side.endpoint();
      await side.connect(first);
      await assert.rejects(side.endpoint().connectLike(second), INVALID_STATE);
      await second.connectLike(first, { privateData: Uint8Array.of(7) });
      assert.deepEqual(second.remote, first.remote);
      assert.notDeepEqual(second.local, first.local);
    },
    async server(side) {
      const { requests$ } = side.listen();
      await (await firstValueFrom(requests$)).accept(side.endpoint());
      const request = await firstValueFrom(requests$);
      assert.equal(request.privateData[0], 7);
      await request.accept(side.endpoint());
    },
  },
  {
    name: 'status and counters follow the work',
    ...onBothSides(async (side) => {
      const ep = side.endpoint();
      const memory = side.zeros(100, READ_WRITE);
      const received = ep.receive(side.zeros(100));
      const idle = { state: 'connected', requests: 0, receives: 0, heldReceives: 0 };
      assert.deepEqual(ep.status(), { ...idle, state: 'unconnected', receives: 1 });
      await side.establish(ep);
      side.oobSendRemote(memory.remote());
      const remote = await side.oobReceiveRemote();
      const local = side.zeros(100).segment();
      ep.cork();
      const requests = [
        ep.send(local.slice(0, 10)),
        ep.write(local.slice(10, 20), remote),
        ep.read(local.slice(30, 30), remote),
      ];
      assert.equal(ep.status().requests, 3);
      ep.uncork();
      await Promise.all([received, ...requests]);
      assert.deepEqual(ep.status(), idle);
      assert.deepEqual(ep.counters(), {
        sends: 1,
        bytesSent: 10,
        receives: 1,
        bytesReceived: 10,
        writes: 1,
        bytesWritten: 20,
        reads: 1,
        bytesRead: 30,
        atomics: 0,
        binds: 0,
        failures: 0,
      });
      await side.barrier();
      await ep.disconnect();
      assert.deepEqual(side.ia.counters(), {
        requests: side.role === 'server' ? 1 : 0,
        rejected: 0,
        established: 1,
        disconnected: 1,
        broken: 0,
        failedAttempts: 0,
        asyncEvents: 0,
      });
    }),
  },
  {
    name: 'a broken endpoint says so exactly once, after its flush',
    async client(side) {
      const evd = side.dispatcher({ streams: ['dto', 'connection', 'async'] });
      const ep = side.endpoint({ receives: evd, connection: evd });
      postSlots(ep, side.zeros(16));
      await side.establish(ep);
      await side.barrier();
      breakEndpoint(ep);
      breakEndpoint(ep);
      const flushed = numbered('receive flushed', 2);
      await expectEvents(evd, ['established', ...flushed, 'broken', 'endpoint-broken']);
      assert.equal(await ep.disconnect(), 'broken');
      ep.close();
      await expectQuiet(evd);
    },
    async server(side) {
      const ep = await side.establish();
      await side.barrier();
      await expectEnd(ep);
    },
  },
  {
    name: 'an endpoint may have no queue in the direction that it does not use',
    async client(side) {
      const ep = await side.establish(side.endpoint({ maxReceives: 0 }));
      await assert.rejects(ep.receive([]), { code: 'DAT_INSUFFICIENT_RESOURCES' });
      await ep.send(side.filled(8, 1));
    },
    async server(side) {
      const ep = side.endpoint({ maxRequests: 0 });
      const received = ep.receive(side.zeros(8));
      await side.establish(ep);
      assertPattern((await received).segment.bytes, 1);
    },
  },
];
