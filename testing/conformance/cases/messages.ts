import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';
import { type Case, onBothSides } from '../case.js';
import {
  assertBytes,
  assertPattern,
  assertZeros,
  beforeArming,
  block,
  expectEnd,
  expectEvents,
  expectQuiet,
  numbered,
  pattern,
  postSlots,
  QUIET_MS,
  range,
  sendSlots,
  SIZES,
  slot,
  take,
  until,
} from '../checks.js';
import { receiving } from '../passive-scripts.js';

const SLACK = 16;
const ROUNDS = 400;
/**
 * How many times a message is sent just before the receiver arms its CQ. Once is too few: the first
 * time, the CQ may still be armed from earlier, which would hide a lost wake-up.
 */
const ARMINGS = 3;

export const messages: Case[] = [
  {
    name: 'every size from none to megabytes arrives whole, and nothing beyond it changes',
    ...onBothSides(async (side) => {
      const ep = side.endpoint();
      const sinks = SIZES.map((size) => side.zeros(size + SLACK));
      const arrivals = sinks.map((sink) => ep.receive(sink.segment(1)));
      await side.establish(ep);
      const [mine, theirs] = side.role === 'client' ? [1, 2] : [2, 1];
      const source = side.filled(Math.max(...SIZES), mine);
      const sent = await Promise.all(SIZES.map((size) => ep.send(source.segment(0, size))));
      for (const [index, size] of SIZES.entries()) {
        assert.equal(sent[index].length, size);
        assert.equal((await arrivals[index]).length, size);
        const { bytes } = sinks[index];
        assert.equal(bytes[0], 0);
        assertPattern(bytes.subarray(1, 1 + size), theirs);
        assertZeros(bytes.subarray(1 + size));
      }
    }),
  },
  {
    name: 'a completion describes its operation, and gives back its cookie',
    ...onBothSides(async (side) => {
      const { ep, evd } = side.posting();
      const cookie = { any: Symbol('value') };
      const sending = side.role === 'client';
      const segment = side.zeros(100).segment(10, sending ? 33 : 50);
      if (!sending) ep.postReceive(segment, { cookie });
      await side.establish(ep);
      if (sending) ep.postSend(segment, { cookie });
      const { endpoint, segment: posted, cookie: returned, ...rest } = await evd.wait();
      assert.ok(endpoint === ep && posted === segment && returned === cookie);
      assert.deepEqual(rest, {
        type: 'completion',
        operation: sending ? 'send' : 'receive',
        status: 'success',
        length: 33,
        immediate: undefined,
        written: false,
        invalidatedKey: undefined,
      });
    }),
  },
  {
    name: 'an operation may have no segments',
    ...onBothSides(async (side) => {
      const ep = side.endpoint();
      const received = ep.receive([]);
      await side.establish(ep);
      assert.equal((await ep.send([])).length, 0);
      assert.equal((await received).length, 0);
    }),
  },
  {
    name: 'segments are gathered and scattered in order, however they are cut',
    async client(side) {
      const ep = await side.establish();
      const first = side.filled(80_000, 1);
      const second = side.filled(5, 2);
      const parts = [first.segment(9000), first.segment(0, 0), second, first.segment(0, 9000)];
      assert.equal((await ep.send(parts)).length, 80_005);
      await ep.send([second.segment(3), second.segment(0, 3)]);
    },
    async server(side) {
      const ep = side.endpoint();
      const a = side.zeros(100_000);
      const b = side.zeros(7);
      const small = side.zeros(8);
      const parts = [a.segment(99_999), b, a.segment(0, 40_000), a.segment(50_000, 45_000)];
      const arrivals = [ep.receive(parts), ep.receive([small.segment(6), small.segment(0, 4)])];
      await side.establish(ep);
      const lengths = (await Promise.all(arrivals)).map(({ length }) => length);
      assert.deepEqual(lengths, [80_005, 5]);
      const first = pattern(80_000, 1);
      const second = pattern(5, 2);
      const expected = [first.subarray(9000), second, first.subarray(0, 9000), Buffer.alloc(5003)];
      assertBytes(Buffer.concat(parts.map(({ bytes }) => bytes)), Buffer.concat(expected));
      assertZeros(a.bytes.subarray(40_000, 50_000));
      assertBytes(small.bytes, Uint8Array.of(...second.slice(0, 3), 0, 0, 0, ...second.slice(3)));
    },
  },
  {
    name: 'as many segments as the adapter allows can be used',
    ...onBothSides(async (side) => {
      const count = side.ia.attributes.maxSegments;
      const ep = side.endpoint({ maxSegments: count });
      const source = side.filled(count * 99, 1);
      const sink = side.zeros(count * 99);
      const backwards = range(count).reverse();
      const received = ep.receive(backwards.map((index) => slot(sink, index, 99)));
      await side.establish(ep);
      await ep.send(backwards.map((index) => slot(source, index, 99)));
      await received;
      assertPattern(sink.bytes, 1);
    }),
  },
  {
    name: 'corked posts go when they are uncorked, in order',
    async client(side) {
      const { ep, evd } = side.posting();
      await side.establish(ep);
      const memory = side.filled(32 * 8, 1);
      ep.cork();
      ep.cork();
      for (const cookie of range(32)) ep.postSend(slot(memory, cookie), { cookie });
      ep.uncork();
      assert.equal(ep.requestsAvailable, 32);
      ep.uncork();
      await expectEvents(evd, numbered('send success', 32));
    },
    async server(side) {
      const { ep, evd } = side.posting();
      const memory = side.zeros(32 * 8);
      ep.cork();
      postSlots(ep, memory);
      ep.uncork();
      await side.establish(ep);
      await expectEvents(evd, numbered('receive success', 32));
      assertPattern(memory.bytes, 1);
    },
  },
  {
    name: 'a suppressed success is silent, and frees its slot',
    async client(side) {
      const { ep, evd } = side.posting({ maxRequests: 4 });
      await side.establish(ep);
      const memory = side.filled(40 * 8, 1);
      for (const cookie of range(40)) {
        // Only the last send is signalled, so suppressed ones must free their slots by themselves.
        await until(side.ia, () => ep.requestsAvailable > 0);
        ep.postSend(slot(memory, cookie), { cookie, suppress: cookie < 39 });
      }
      await expectEvents(evd, ['send success 39']);
      assert.equal(ep.requestsAvailable, 4);
    },
    server: receiving(40),
  },
  {
    name: 'a full queue refuses a post, naming its limit, until an event is taken',
    ...onBothSides(async (side) => {
      const requests = side.dispatcher({ streams: ['dto'] });
      const { ep, evd } = side.posting({ requests, maxRequests: 2, maxReceives: 3 });
      const source = side.zeros(8);
      const sink = side.zeros(24);
      const code = 'DAT_INSUFFICIENT_RESOURCES';
      postSlots(ep, sink);
      assert.equal(ep.receivesAvailable, 0);
      assert.throws(() => ep.postReceive(sink), { code, message: /maxReceives is 3/ });
      await side.establish(ep);
      ep.postSend(source);
      ep.postSend(source);
      await take(evd, 2);
      assert.equal(ep.requestsAvailable, 0);
      assert.throws(() => ep.postSend(source), { code, message: /maxRequests is 2/ });
      await requests.wait({ threshold: 2 });
      assert.equal(ep.requestsAvailable, 1);
      ep.postSend(source);
      await expectEvents(evd, ['receive success 2']);
    }),
  },
  {
    name: 'a send with no receive waits for one, or ends the connection, as the adapter says',
    async client(side) {
      const { ep, evd } = side.posting();
      await side.establish(ep);
      ep.postSend(side.filled(1000, 1));
      if (!side.ia.attributes.sendWaitsForReceive) return expectEnd(ep);
      if (ep.attributes.placesOnCompletion) await expectQuiet(evd);
      await side.barrier();
      await expectEvents(evd, ['send success']);
    },
    async server(side) {
      const ep = await side.establish();
      if (!side.ia.attributes.sendWaitsForReceive) return expectEnd(ep);
      await side.barrier();
      assertPattern((await ep.receive(side.zeros(1000))).segment.bytes, 1);
    },
  },
  {
    name: 'a receiver with few receives, slowly refilled, gets all in order',
    needs: ['sendWaitsForReceive'],
    client: async (side) => sendSlots(await side.establish(), side.filled(512 * 8, 1)),
    async server(side) {
      const { ep, evd } = side.posting({ maxReceives: 16 });
      const memory = side.zeros(512 * 8);
      for (const cookie of range(16)) ep.postReceive(slot(memory, cookie), { cookie });
      await side.establish(ep);
      for (const index of range(512)) {
        await expectEvents(evd, [`receive success ${index}`]);
        if (index % 64 === 0) await sleep(2);
        if (index + 16 < 512) ep.postReceive(slot(memory, index + 16), { cookie: index + 16 });
      }
      assertPattern(memory.bytes, 1);
    },
  },
  {
    name: 'a message longer than its receive fails it, and stays inside it',
    async client(side) {
      const ep = await side.establish();
      const sent = ep.send(side.filled(101, 1));
      if (ep.attributes.placesOnCompletion) {
        await assert.rejects(sent, { status: 'remote-responder' });
      }
      await expectEnd(ep);
    },
    async server(side) {
      const { ep, evd } = side.posting();
      const memory = side.zeros(400);
      ep.postReceive(memory.segment(0, 100));
      ep.postReceive(memory.segment(200));
      await side.establish(ep);
      await expectEvents(evd, ['receive local-length', 'receive flushed']);
      assert.equal(await ep.closed, 'broken');
      assertZeros(memory.bytes.subarray(100));
    },
  },
  {
    name: 'a ping-pong with uneven pauses never misses a wake-up',
    ...onBothSides(async (side) => {
      const ep = side.endpoint();
      const source = side.zeros(2);
      const sink = side.zeros(2);
      let received = ep.receive(sink);
      await side.establish(ep);
      for (const round of range(ROUNDS)) {
        // The pauses fall on both sides of the moment when the peer stops spinning and arms its CQ.
        block(((round * 7) % 40) / 100);
        source.bytes.set([round >> 8, round]);
        if (side.role === 'client') await ep.send(source);
        await received;
        assertBytes(sink.bytes, source.bytes);
        received = ep.receive(sink);
        if (side.role === 'server') await ep.send(source);
      }
    }),
  },
  {
    name: 'a message that arrives between the last poll and the arming still wakes its receiver',
    async client(side) {
      const ep = await side.establish();
      const memory = side.zeros(8 * ARMINGS);
      for (const index of range(ARMINGS)) {
        const received = ep.receive(slot(memory, index));
        await beforeArming(side.ia, () => {
          side.oobSend('send');
          block(QUIET_MS);
        });
        await received;
      }
      assertPattern(memory.bytes, 1);
    },
    async server(side) {
      const ep = await side.establish();
      const memory = side.filled(8 * ARMINGS, 1);
      for (const index of range(ARMINGS)) {
        await side.oobReceive();
        await ep.send(slot(memory, index));
      }
    },
  },
  {
    name: 'a peer whose thread is busy is not taken for dead',
    async client(side) {
      const ep = await side.establish();
      await side.barrier();
      await ep.send(side.filled(1 << 20, 1));
    },
    async server(side) {
      const ep = side.endpoint();
      const received = ep.receive(side.zeros(1 << 20));
      await side.establish(ep);
      await side.barrier();
      block(10 * QUIET_MS);
      assertPattern((await received).segment.bytes, 1);
    },
  },
];
