import assert from 'node:assert/strict';
import { type Case, onBothSides } from '../case.js';
import {
  assertBytes,
  assertPattern,
  assertZeros,
  expectEvents,
  numbered,
  pattern,
  range,
  READ_WRITE,
  settleWrites,
  SIZES,
  slot,
} from '../checks.js';
import { offering } from '../passive-scripts.js';

const LARGEST = Math.max(...SIZES);
const BLOCK = 256 * 1024;

export const oneSided: Case[] = [
  {
    name: 'a write of any size lands at its offset, and nothing beyond it changes',
    async client(side) {
      const ep = await side.establish();
      const source = side.filled(LARGEST, 1);
      const scratch = side.zeros(1).segment();
      for (const size of SIZES) {
        const remote = await side.oobReceiveRemote();
        const { operation, length } = await ep.write(source.segment(0, size), remote.slice(3));
        assert.deepEqual([operation, length], ['write', size]);
        await settleWrites(ep, scratch, remote);
        side.oobSend('placed');
      }
    },
    async server(side) {
      await side.establish();
      for (const size of SIZES) {
        const memory = side.zeros(size + 16, READ_WRITE);
        side.oobSendRemote(memory.remote());
        await side.oobReceive();
        memory.sync();
        assertZeros(memory.bytes.subarray(0, 3));
        assertPattern(memory.bytes.subarray(3, 3 + size), 1);
        assertZeros(memory.bytes.subarray(3 + size));
      }
    },
  },
  {
    name: 'a read of any size comes from its offset, and nothing beyond it changes',
    async client(side) {
      const ep = await side.establish();
      const remote = await side.oobReceiveRemote();
      const expected = pattern(LARGEST + 5, 1);
      for (const size of SIZES) {
        const sink = side.zeros(size + 16);
        const { operation, length } = await ep.read(sink.segment(0, size), remote.slice(5));
        assert.deepEqual([operation, length], ['read', size]);
        assertBytes(sink.bytes.subarray(0, size), expected.subarray(5, 5 + size));
        assertZeros(sink.bytes.subarray(size));
      }
    },
    server: offering(LARGEST + 5),
  },
  {
    name: 'a write gathers and a read scatters',
    async client(side) {
      const ep = await side.establish();
      const remote = await side.oobReceiveRemote();
      const source = side.filled(4 * 9001, 2);
      const sink = side.zeros(4 * 9001);
      const order = [2, 0, 3, 1];
      const gathered = order.map((index) => slot(source, index, 9001));
      await ep.write(gathered, remote);
      const most = side.ia.attributes.maxReadSegments;
      for (let from = 0; from < order.length; from += most) {
        const scattered = order.slice(from, from + most).map((index) => slot(sink, index, 9001));
        await ep.read(scattered, remote.slice(from * 9001));
      }
      assertPattern(sink.bytes, 2);
      await ep.read(sink, remote);
      assertBytes(sink.bytes, Buffer.concat(gathered.map(({ bytes }) => bytes)));
    },
    server: offering(4 * 9001),
  },
  {
    name: 'mixed requests complete in order, and a send arrives after the writes before it',
    async client(side) {
      const { ep, evd } = side.posting();
      await side.establish(ep);
      const remote = await side.oobReceiveRemote();
      const source = side.filled(2 * BLOCK, 2);
      const sink = side.zeros(BLOCK);
      ep.postWrite(source.segment(0, BLOCK), remote);
      ep.postRead(sink, remote);
      ep.postWrite(source.segment(BLOCK), remote.slice(BLOCK));
      ep.postSend([]);
      await expectEvents(evd, ['write success', 'read success', 'write success', 'send success']);
      assertPattern(sink.bytes, 2);
    },
    async server(side) {
      const ep = side.endpoint();
      const received = ep.receive([]);
      await side.establish(ep);
      const memory = side.zeros(2 * BLOCK, READ_WRITE);
      side.oobSendRemote(memory.remote());
      await received;
      assertPattern(memory.bytes, 2);
    },
  },
  {
    name: 'a fenced write waits for the read before it',
    async client(side) {
      const { ep, evd } = side.posting();
      await side.establish(ep);
      const remote = await side.oobReceiveRemote();
      const relay = side.zeros(BLOCK);
      const check = side.zeros(BLOCK);
      ep.postRead(relay, remote);
      ep.postWrite(relay, remote.slice(BLOCK), { fence: true });
      ep.postRead(check, remote.slice(BLOCK));
      await expectEvents(evd, ['read success', 'write success', 'read success']);
      assertPattern(check.bytes, 1);
    },
    server: offering(2 * BLOCK),
  },
  {
    name: 'a fenced send that is small enough to go inline still carries what was read',
    async client(side) {
      const { ep, evd } = side.posting();
      await side.establish(ep);
      const relay = side.zeros(8);
      ep.postRead(relay, await side.oobReceiveRemote());
      ep.postSend(relay, { fence: true });
      await expectEvents(evd, ['read success', 'send success']);
    },
    async server(side) {
      const ep = side.endpoint();
      const received = ep.receive(side.zeros(8));
      await side.establish(ep);
      side.oobSendRemote(side.filled(8, 1, READ_WRITE).remote());
      assertPattern((await received).segment.bytes, 1);
    },
  },
  {
    name: 'more reads than the peer serves at once wait their turn',
    async client(side) {
      const { ep, evd } = side.posting({ maxReadsOut: 8 });
      await side.establish(ep);
      // In MPA's IRD/ORD negotiation the acceptor may raise its IRD instead of lowering our ORD.
      assert.ok([2, 8].includes(ep.attributes.maxReadsOut));
      const remote = await side.oobReceiveRemote();
      const sink = side.zeros(32 * 5000);
      for (const cookie of range(32)) {
        ep.postRead(slot(sink, cookie, 5000), remote.slice(cookie * 5000), { cookie });
      }
      await expectEvents(evd, numbered('read success', 32));
      assertPattern(sink.bytes, 1);
    },
    async server(side) {
      await side.establish(side.endpoint({ maxReadsIn: 2 }));
      side.oobSendRemote(side.filled(32 * 5000, 1, READ_WRITE).remote());
    },
  },
  {
    name: 'both ends can read and write each other at once',
    ...onBothSides(async (side) => {
      const ep = await side.establish();
      const [mine, theirs] = side.role === 'client' ? [1, 2] : [2, 1];
      const size = 8 * BLOCK;
      const source = side.filled(size, mine, READ_WRITE);
      const written = side.zeros(size, READ_WRITE);
      const read = side.zeros(size);
      side.oobSendRemote(source.remote());
      side.oobSendRemote(written.remote());
      const from = await side.oobReceiveRemote();
      const to = await side.oobReceiveRemote();
      await Promise.all([ep.write(source, to), ep.read(read, from)]);
      await side.barrier();
      assertPattern(read.bytes, theirs);
      assertPattern(written.bytes, theirs);
    }),
  },
  {
    name: "a send that waits for a receive does not hold up the answer to the peer's read",
    needs: ['sendWaitsForReceive'],
    async client(side) {
      const ep = await side.establish();
      const memory = side.filled(BLOCK, 1, READ_WRITE);
      const sent = ep.send(memory);
      side.oobSendRemote(memory.remote());
      await sent;
    },
    async server(side) {
      const ep = await side.establish();
      const read = await ep.read(side.zeros(BLOCK), await side.oobReceiveRemote());
      assertPattern(read.segment.bytes, 1);
      assertPattern((await ep.receive(side.zeros(BLOCK))).segment.bytes, 1);
    },
  },
];
