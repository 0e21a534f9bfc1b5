import assert from 'node:assert/strict';
import type { Case } from '../case.js';
import {
  assertPattern,
  expectEvents,
  expectQuiet,
  INVALID_PARAMETER,
  INVALID_STATE,
  isPending,
  numbered,
  postSlots,
  range,
  sendSlots,
  slot,
  summarize,
  take,
  takeAll,
  TIMED_OUT,
  until,
} from '../checks.js';
import { receiving, sending } from '../passive-scripts.js';

const TRAFFIC = 600;

export const dispatchers: Case[] = [
  {
    name: 'resizing up and down under traffic loses and reorders nothing',
    async client(side) {
      const evd = side.dispatcher({ streams: ['dto'], capacity: 1 });
      const ep = await side.establish(side.endpoint({ requests: evd, maxRequests: 32 }));
      const memory = side.filled(8 * TRAFFIC, 1);
      let posted = 0;
      for (const index of range(TRAFFIC)) {
        for (; posted < TRAFFIC && ep.requestsAvailable > 0; posted++) {
          ep.postSend(slot(memory, posted), { cookie: posted });
        }
        if (index % 25 === 0) {
          const capacity = index % 50 === 0 ? 1000 + index : 32;
          evd.resize(capacity);
          assert.equal(evd.capacity, capacity);
        }
        await expectEvents(evd, [`send success ${index}`]);
      }
    },
    async server(side) {
      const evd = side.dispatcher({ streams: ['dto'] });
      const ep = side.endpoint({ receives: evd, maxReceives: TRAFFIC });
      const memory = side.zeros(8 * TRAFFIC);
      postSlots(ep, memory);
      await side.establish(ep);
      for (const index of range(TRAFFIC)) {
        if (index % 20 === 0) evd.resize(index % 40 === 0 ? 4000 : TRAFFIC);
        await expectEvents(evd, [`receive success ${index}`]);
      }
      assertPattern(memory.bytes, 1);
    },
  },
  {
    name: 'a resize that fails keeps the old size and the events',
    client(side) {
      const evd = side.dispatcher({ capacity: 16 });
      const ep = side.endpoint({ receives: evd, maxReceives: 4 });
      for (const data of range(6)) evd.post(data);
      assert.throws(() => evd.resize(3), INVALID_STATE);
      assert.throws(() => evd.resize(5), INVALID_STATE);
      const tooMany = side.ia.attributes.maxDispatcherCapacity + 1;
      assert.throws(() => evd.resize(tooMany), INVALID_PARAMETER);
      assert.equal(evd.capacity, 16);
      ep.close();
      evd.resize(6);
      assert.deepEqual(summarize(takeAll(evd)), numbered('software', 6));
    },
  },
  {
    name: 'a small dispatcher grows to hold all that its endpoints can complete',
    async client(side) {
      const evd = side.dispatcher({ streams: ['dto'], capacity: 16 });
      const endpoints = [];
      while (endpoints.length < 8) {
        const ep = side.endpoint({ receives: evd, maxReceives: 64 });
        postSlots(ep, side.zeros(8 * 64));
        endpoints.push(await side.establish(ep));
      }
      await until(side.ia, () => evd.length === 8 * 64);
      const events = takeAll(evd);
      for (const ep of endpoints) {
        const own = events.filter(({ endpoint }) => endpoint === ep);
        assert.deepEqual(summarize(own), numbered('receive success', 64));
        assertPattern(Buffer.concat(own.map(({ segment }) => segment.bytes)), 1);
      }
      assert.deepEqual([evd.counters().overflows, side.ia.asyncDispatcher.length], [0, 0]);
    },
    async server(side) {
      const memory = side.filled(8 * 64, 1);
      for (let count = 0; count < 8; count++) await sendSlots(await side.establish(), memory);
    },
  },
  {
    name: 'a capacity beyond the limit is refused, not cut',
    client(side) {
      const limit = side.ia.attributes.maxDispatcherCapacity;
      const refusal = { ...INVALID_PARAMETER, message: new RegExp(`${limit}`) };
      assert.throws(() => side.dispatcher({ capacity: limit + 1 }), refusal);
    },
  },
  {
    name: 'a wait takes one event once its threshold is reached, and a timeout takes none',
    async client(side) {
      const { ep, evd } = side.posting();
      postSlots(ep, side.zeros(32));
      await side.establish(ep);
      await side.barrier();
      await until(side.ia, () => evd.length === 3);
      await assert.rejects(evd.wait({ threshold: 4, timeout: 1 }), TIMED_OUT);
      await assert.rejects(evd.wait({ threshold: evd.capacity + 1 }), INVALID_PARAMETER);
      const waited = evd.wait({ threshold: 4 });
      await assert.rejects(evd.wait(), INVALID_STATE);
      assert.throws(() => evd.dequeue(), INVALID_STATE);
      await side.barrier();
      assert.equal((await waited).cookie, 0);
      assert.equal(evd.length, 3);
      assert.deepEqual(evd.counters(), { events: 4, overflows: 0, waits: 2, blockedWaits: 2 });
    },
    server: sending(3, 1),
  },
  {
    name: 'with solicited notification only a solicited or failed receive wakes a waiter',
    needs: ['solicitedNotification'],
    async client(side) {
      const evd = side.dispatcher({ streams: ['dto'], notify: 'solicited' });
      const ep = side.endpoint({ receives: evd });
      postSlots(ep, side.zeros(24));
      await side.establish(ep);
      const waited = evd.wait();
      await side.barrier();
      await side.barrier();
      assert.ok(await isPending(waited));
      await side.barrier();
      assert.equal((await waited).cookie, 0);
      await expectEvents(evd, ['receive success 1']);
      const flushed = evd.wait();
      await side.barrier();
      assert.equal((await flushed).status, 'flushed');
    },
    async server(side) {
      const ep = await side.establish();
      const memory = side.zeros(8);
      await side.barrier();
      await ep.send(memory);
      await side.barrier();
      await side.barrier();
      await ep.send(memory, { solicited: true });
      await side.barrier();
      await ep.disconnect();
    },
  },
  {
    name: 'an unsignalled completion is queued, but wakes nobody',
    async client(side) {
      const { ep, evd } = side.posting();
      await side.establish(ep);
      const memory = side.filled(16, 1);
      const waited = evd.wait();
      ep.postSend(slot(memory, 0), { cookie: 0, unsignalled: true });
      await until(side.ia, () => evd.length === 1);
      assert.ok(await isPending(waited));
      ep.postSend(slot(memory, 1), { cookie: 1 });
      assert.deepEqual(summarize([await waited, await evd.wait()]), numbered('send success', 2));
    },
    server: receiving(2),
  },
  {
    name: 'an unwaitable dispatcher fails waits, but still queues',
    async client(side) {
      const { ep, evd } = side.posting();
      postSlots(ep, side.zeros(16));
      await side.establish(ep);
      const waited = evd.wait();
      evd.waitable = false;
      await assert.rejects(waited, INVALID_STATE);
      await side.barrier();
      await until(side.ia, () => evd.length === 2);
      await assert.rejects(evd.wait(), INVALID_STATE);
      assert.equal(evd.dequeue()?.cookie, 0);
      evd.waitable = true;
      await expectEvents(evd, ['receive success 1']);
    },
    server: sending(2),
  },
  {
    name: 'software events wake a waiter, keep their order, and stop at the capacity',
    async client(side) {
      const evd = side.dispatcher({ streams: ['software'], capacity: 2 });
      const data = { any: 'value' };
      const waited = evd.wait();
      evd.post(data);
      assert.equal((await waited).data, data);
      evd.post(0);
      evd.post(1);
      assert.throws(() => evd.post(2), { code: 'DAT_QUEUE_FULL' });
      await expectEvents(evd, numbered('software', 2));
      await expectQuiet(side.ia.asyncDispatcher);
      assert.throws(() => side.dispatcher({ streams: ['dto'] }).post(), INVALID_PARAMETER);
    },
  },
  {
    name: 'one dispatcher can merge every stream',
    async client(side) {
      const { endpoint: ep } = await side.connect(side.endpoint());
      await ep.send(side.zeros(8));
      await side.barrier();
      await ep.send(side.zeros(9)).catch(() => undefined);
    },
    async server(side) {
      const evd = side.dispatcher({
        streams: ['dto', 'rmr-bind', 'connection', 'connection-request', 'software', 'async'],
      });
      const ep = side.endpoint({ requests: evd, receives: evd, connection: evd });
      postSlots(ep, side.zeros(16));
      side.listen({ requests: evd });
      const event = await evd.wait();
      assert.equal(event.type, 'connection-request');
      evd.post(0);
      await event.request.accept(ep);
      await expectEvents(evd, ['software 0', 'established', 'receive success 0']);
      await side.barrier();
      await expectEvents(evd, ['receive local-length 1', 'broken', 'endpoint-broken']);
      await expectQuiet(evd);
    },
  },
  {
    name: 'an overflow is reported as an event, and the request that did not fit is rejected',
    async client(side) {
      const requests = side.dispatcher({
        streams: ['connection-request', 'software'],
        capacity: 1,
      });
      requests.post(0);
      const { address: host, port } = side.own(side.ia.listen({ requests }));
      await assert.rejects(side.endpoint().connect({ host, port }), { reason: 'peer-rejected' });
      const [event] = await take(side.ia.asyncDispatcher, 1);
      assert.ok(event.type === 'dispatcher-overflow' && event.dispatcher === requests);
      assert.deepEqual(summarize(takeAll(requests)), ['software 0']);
      assert.equal(requests.counters().overflows, 1);
    },
  },
  {
    name: 'a dispatcher in use cannot be closed, and closing a free one ends its wait',
    async client(side) {
      const { ep, evd } = side.posting();
      assert.throws(() => evd.close(), INVALID_STATE);
      ep.close();
      const waited = evd.wait();
      evd.close();
      await assert.rejects(waited, { code: 'DAT_ABORT' });
    },
  },
];
