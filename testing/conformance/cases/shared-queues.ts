import assert from 'node:assert/strict';
import { firstValueFrom } from 'rxjs';
import type * as dat from '../../../dat/index.js';
import type { Case } from '../case.js';
import {
  assertPattern,
  block,
  expectEnd,
  expectEvents,
  expectQuiet,
  INVALID_STATE,
  numbered,
  postSlots,
  QUIET_MS,
  range,
  sendSlots,
  slot,
  summarize,
  take,
  takeAll,
  until,
} from '../checks.js';
import { sending } from '../passive-scripts.js';
import type { Side, Target } from '../side.js';

const PEERS = 3;
const EACH = 5;

interface Shared {
  readonly srq: dat.SharedReceiveQueue;
  readonly evd: dat.EventDispatcher<dat.CompletionEvent>;
  readonly ep: dat.Endpoint;
}

/** An endpoint, connected, on a shared queue that holds `posted` receives. */
async function shared(side: Side, posted: number, maxReceives = posted): Promise<Shared> {
  const srq = side.own(side.pz.createSharedReceiveQueue({ maxReceives }));
  if (posted > 0) postSlots(srq, side.zeros(8 * posted));
  const { ep, evd } = side.posting({ sharedQueue: srq });
  await side.establish(ep);
  return { srq, evd, ep };
}

const bytesOf = (events: dat.CompletionEvent[]): Uint8Array =>
  Buffer.concat(events.map(({ segment }) => segment.bytes));

const cases: Case[] = [
  {
    name: 'endpoints draw on one queue, each in its own order and after its own established',
    async client(side) {
      const target = await side.oobReceive<Target>();
      const connectAs = async (id: number): Promise<void> => {
        const ep = side.endpoint();
        const memory = side.filled(8 * EACH, id);
        await ep.connect({ ...target, privateData: Uint8Array.of(id) });
        await sendSlots(ep, memory);
      };
      await Promise.all(range(PEERS).map(connectAs));
    },
    async server(side) {
      const srq = side.own(side.pz.createSharedReceiveQueue());
      postSlots(srq, side.zeros(8 * PEERS * EACH));
      const evd = side.dispatcher({ streams: ['dto', 'connection'] });
      const { requests$ } = side.listen();
      const requests = [];
      while (requests.length < PEERS) requests.push(await firstValueFrom(requests$));
      const endpoints: dat.Endpoint[] = [];
      for (const request of requests) {
        const ep = side.endpoint({ sharedQueue: srq, receives: evd, connection: evd });
        endpoints[request.privateData[0]] = ep;
        void request.accept(ep);
      }
      // Blocks, so that one poll finds every peer's messages and the ends of their handshakes.
      block(QUIET_MS);
      const events = await take(evd, PEERS * (EACH + 1));
      for (const [id, ep] of endpoints.entries()) {
        const own = events.filter(({ endpoint }) => endpoint === ep);
        assert.equal(own[0].type, 'established');
        assert.equal(own.length, EACH + 1);
        assertPattern(bytesOf(own.filter((event) => event.type === 'completion')), id);
      }
      assert.equal(srq.length, 0);
    },
  },
  {
    name: 'a large message is scattered over the segments of one receive',
    async client(side) {
      const srq = side.own(side.pz.createSharedReceiveQueue({ maxSegments: 2 }));
      const memory = side.zeros(1 << 20);
      const parts = [memory.segment(1001), memory.segment(0, 1001)];
      srq.postReceive(parts);
      const { ep, evd } = side.posting({ sharedQueue: srq });
      assert.throws(() => ep.postReceive(memory), INVALID_STATE);
      await side.establish(ep);
      assert.equal((await evd.wait()).length, 1 << 20);
      assertPattern(Buffer.concat(parts.map(({ bytes }) => bytes)), 1);
    },
    server: async (side) => (await side.establish()).send(side.filled(1 << 20, 1)),
  },
  {
    name: 'sends wait while the queue is empty',
    needs: ['sendWaitsForReceive'],
    async client(side) {
      const { srq, evd } = await shared(side, 0, 4);
      await side.barrier();
      await expectQuiet(evd);
      const memory = side.zeros(8 * 12);
      for (const from of [0, 4, 8]) {
        for (const cookie of range(4, from)) srq.postReceive(slot(memory, cookie), { cookie });
        await expectEvents(evd, numbered('receive success', 4, from));
      }
      assertPattern(memory.bytes, 1);
    },
    server: sending(12),
  },
  {
    name: 'an endpoint that ends leaves the unused receives to the others',
    async client(side) {
      const { srq, evd, ep } = await shared(side, 3);
      await expectEvents(evd, ['receive success 0']);
      await ep.closed;
      assert.throws(() => srq.close(), INVALID_STATE);
      ep.close();
      assert.deepEqual([takeAll(evd), srq.length], [[], 2]);
      await side.establish(side.endpoint({ sharedQueue: srq, receives: evd }));
      assertPattern(bytesOf(await expectEvents(evd, numbered('receive success', 2, 1))), 2);
    },
    async server(side) {
      const ep = await side.establish();
      await ep.send(side.zeros(8));
      await ep.disconnect();
      await sendSlots(await side.establish(), side.filled(16, 2));
    },
  },
  {
    name: 'a message that is too long fails one receive and one endpoint',
    async client(side) {
      const { srq, evd, ep } = await shared(side, 2);
      await expectEvents(evd, ['receive local-length 0']);
      assert.equal(await ep.closed, 'broken');
      await side.establish(side.endpoint({ sharedQueue: srq, receives: evd }));
      assertPattern(bytesOf(await expectEvents(evd, ['receive success 1'])), 1);
    },
    async server(side) {
      const ep = await side.establish();
      await Promise.allSettled([ep.send(side.zeros(9))]);
      await expectEnd(ep);
      await (await side.establish()).send(side.filled(8, 1));
    },
  },
  {
    name: 'the queue shrinks, but not below what is posted',
    async client(side) {
      const { srq, evd } = await shared(side, 3, 16);
      assert.throws(() => srq.resize(2), INVALID_STATE);
      assert.equal(srq.maxReceives, 16);
      srq.resize(3);
      assert.throws(() => srq.postReceive([]), { code: 'DAT_INSUFFICIENT_RESOURCES' });
      await side.barrier();
      assertPattern(bytesOf(await expectEvents(evd, numbered('receive success', 3))), 1);
    },
    server: sending(3),
  },
  {
    name: 'the queue grows under traffic, keeping what is posted',
    needs: ['growsSharedQueues'],
    async client(side) {
      const { srq, evd } = await shared(side, 4);
      await side.barrier();
      srq.resize(400);
      const memory = side.zeros(8 * 400);
      for (const cookie of range(396, 4)) srq.postReceive(slot(memory, cookie), { cookie });
      await side.barrier();
      await until(side.ia, () => evd.length === 400);
      assertPattern(bytesOf(await expectEvents(evd, numbered('receive success', 400))), 1);
    },
    server: sending(2, 398),
  },
  {
    name: 'the low watermark gives one event each time that it is set',
    async client(side) {
      const { srq, evd } = await shared(side, 6);
      const alarmsAfter = async (messages: number): Promise<string[]> => {
        await side.barrier();
        await take(evd, messages);
        const alarms = takeAll(side.ia.asyncDispatcher);
        assert.ok(alarms.every((alarm) => 'queue' in alarm && alarm.queue === srq));
        return summarize(alarms);
      };
      srq.setLowWatermark(4);
      assert.deepEqual(await alarmsAfter(2), []);
      assert.deepEqual(await alarmsAfter(2), ['low-watermark']);
      srq.setLowWatermark(2);
      assert.deepEqual(await alarmsAfter(2), ['low-watermark']);
    },
    server: sending(2, 2, 2),
  },
  {
    name: 'an endpoint is warned above its soft watermark, and broken above its hard one',
    async client(side) {
      const { ep, evd } = await shared(side, 8);
      ep.setWatermarks({ soft: 1, hard: 3 });
      await side.barrier();
      await until(side.ia, () => evd.length === 3);
      assert.equal(ep.status().heldReceives, 3);
      assert.deepEqual(summarize(takeAll(side.ia.asyncDispatcher)), ['high-watermark']);
      await side.barrier();
      assert.equal(await ep.closed, 'broken');
      assert.deepEqual(summarize(takeAll(side.ia.asyncDispatcher)), ['endpoint-broken']);
      assert.equal(takeAll(evd).length, 4);
      assert.equal(ep.status().heldReceives, 0);
    },
    async server(side) {
      const ep = await side.establish();
      await side.barrier();
      await sendSlots(ep, side.zeros(24));
      await side.barrier();
      await Promise.allSettled([ep.send([])]);
      await expectEnd(ep);
    },
  },
];

export const sharedQueues = cases.map((test): Case => ({
  ...test,
  needs: ['maxSharedQueueDepth', ...(test.needs ?? [])],
}));
