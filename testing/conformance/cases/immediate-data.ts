import assert from 'node:assert/strict';
import type { Case } from '../case.js';
import {
  assertPattern,
  assertZeros,
  expectEnd,
  expectAccessError,
  isPending,
  READ_WRITE,
} from '../checks.js';

const WRITES = [
  { size: 0, immediate: 0 },
  { size: 5, immediate: 0x01020304 },
  { size: 300_001, immediate: 0xffff_fffe },
];

export const immediateData: Case[] = [
  {
    name: 'it completes a receive once the write is in place, and leaves that memory alone',
    needs: ['immediateData'],
    async client(side) {
      const ep = await side.establish();
      for (const { size, immediate } of WRITES) {
        const source = side.filled(size + 1, 1).segment(0, size);
        const event = await ep.write(source, await side.oobReceiveRemote(), { immediate });
        assert.deepEqual([event.operation, event.length], ['write', size]);
      }
      await side.barrier();
      await ep.send([]);
    },
    async server(side) {
      const ep = await side.establish();
      const sink = side.zeros(2);
      for (const { size, immediate } of WRITES) {
        const memory = side.zeros(size + 1, READ_WRITE);
        const received = ep.receive(sink);
        side.oobSendRemote(memory.remote());
        const event = await received;
        assert.deepEqual([event.written, event.immediate, event.length], [true, immediate, size]);
        assertPattern(memory.bytes.subarray(0, size), 1);
        assertZeros(sink.bytes);
      }
      const plain = ep.receive(sink);
      await side.barrier();
      const { written, immediate } = await plain;
      assert.deepEqual([written, immediate], [false, undefined]);
    },
  },
  {
    name: 'it waits for a receive, as a send does',
    needs: ['immediateData', 'sendWaitsForReceive'],
    async client(side) {
      const ep = await side.establish();
      const written = ep.write(side.filled(8, 1), await side.oobReceiveRemote(), { immediate: 9 });
      assert.ok(await isPending(written));
      await side.barrier();
      await written;
    },
    async server(side) {
      const ep = await side.establish();
      const memory = side.zeros(8, READ_WRITE);
      side.oobSendRemote(memory.remote());
      await side.barrier();
      assert.equal((await ep.receive([])).immediate, 9);
      assertPattern(memory.bytes, 1);
    },
  },
  {
    name: 'it is not delivered if its write is refused',
    needs: ['immediateData'],
    async client(side) {
      const ep = await side.establish();
      await expectAccessError(
        ep,
        ep.write(side.zeros(8), await side.oobReceiveRemote(), { immediate: 1 }),
      );
    },
    async server(side) {
      const ep = await side.establish();
      const memory = side.filled(8, 1, { access: ['remote-read'] });
      const received = ep.receive([]);
      side.oobSendRemote(memory.remote());
      await assert.rejects(received);
      await expectEnd(ep);
      assertPattern(memory.bytes, 1);
    },
  },
];
