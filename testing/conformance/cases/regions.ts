import assert from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import { setImmediate as nextImmediate } from 'node:timers/promises';
import { setFlagsFromString } from 'node:v8';
import { runInNewContext } from 'node:vm';
import { isMainThread } from 'node:worker_threads';
import type { Case } from '../case.js';
import {
  assertBytes,
  assertPattern,
  assertZeros,
  expectEnd,
  expectAccessError,
  INVALID_PARAMETER,
  INVALID_STATE,
  pattern,
  range,
  READ_WRITE,
} from '../checks.js';
import { offering } from '../passive-scripts.js';
import type { Side } from '../side.js';

const SIZE = 10_000;

/**
 * Returns a buffer to register. In a worker on a DMA device it is a `SharedArrayBuffer`, since
 * terminating the worker would free an `ArrayBuffer` that the device can still write.
 */
function userBuffer({ ia }: Side, size: number): ArrayBufferLike {
  const mustShare = !isMainThread && ia.attributes.directMemoryAccess;
  return mustShare ? new SharedArrayBuffer(size) : new ArrayBuffer(size);
}

async function collectGarbage(): Promise<void> {
  setFlagsFromString('--expose-gc');
  await nextImmediate();
  (runInNewContext('gc') as () => void)();
}

export const regions: Case[] = [
  {
    name: 'new memory is zeroed, even where old memory was',
    client(side) {
      for (const size of [1, 4096, 70_000, 1, 4096, 70_000]) {
        const memory = side.zeros(size);
        assert.equal(memory.bytes.length, size);
        assertZeros(memory.bytes);
        memory.bytes.fill(0xff);
        memory.close();
      }
    },
  },
  {
    name: 'registered memory is used in place, small or large, by either end',
    async client(side) {
      const ep = await side.establish();
      for (const size of [16, 300_000]) {
        const remote = await side.oobReceiveRemote();
        const numbers = new Float64Array(userBuffer(side, size + 8), 8);
        const mine = side.own(side.pz.register(numbers));
        await ep.read(mine, remote);
        assertPattern(new Uint8Array(numbers.buffer, 8), 1);
        new Uint8Array(numbers.buffer, 8).set(pattern(size, 2));
        await ep.write(mine, remote);
        await ep.send(mine);
      }
    },
    async server(side) {
      const ep = await side.establish();
      for (const size of [16, 300_000]) {
        const [open, sink] = range(2).map(() => new Uint8Array(userBuffer(side, size + 1), 1));
        open.set(pattern(size, 1));
        const received = ep.receive(side.own(side.pz.register(sink)));
        side.oobSendRemote(side.own(side.pz.register(open, READ_WRITE)).remote());
        await received;
        assertPattern(open, 2);
        assertPattern(sink, 2);
      }
    },
  },
  {
    name: 'posted memory outlives every reference to it',
    async client(side) {
      const { ep, evd } = side.posting();
      await side.establish(ep);
      const remote = await side.oobReceiveRemote();
      ep.cork();
      for (const size of [16, SIZE]) ep.postRead(side.pz.register(userBuffer(side, size)), remote);
      await collectGarbage();
      const successors = range(64).map(() => new Uint8Array(SIZE));
      ep.uncork();
      for (const size of [16, SIZE]) {
        const { segment } = await evd.wait();
        side.own(segment.region);
        assertBytes(segment.bytes, pattern(size, 1));
      }
      successors.forEach(assertZeros);
    },
    server: offering(SIZE),
  },
  {
    name: 'memory that could vanish is refused',
    client({ pz }) {
      const resizable = Reflect.construct(ArrayBuffer, [8, { maxByteLength: 16 }]) as ArrayBuffer;
      assert.throws(() => pz.register(resizable), INVALID_PARAMETER);
      const detached = new ArrayBuffer(8);
      structuredClone(detached, { transfer: [detached] });
      assert.throws(() => pz.register(detached), INVALID_PARAMETER);
    },
  },
  {
    name: 'a region in use cannot be closed, and an old view of a closed one is harmless',
    client(side) {
      const { ep } = side.posting();
      const memory = side.zeros(SIZE);
      const { bytes } = memory;
      ep.postReceive(memory);
      assert.throws(() => memory.close(), INVALID_STATE);
      assert.throws(() => side.pz.close(), INVALID_STATE);
      ep.close();
      memory.close();
      assert.throws(() => memory.bytes, { code: 'DAT_INVALID_HANDLE' });
      bytes.fill(1);
      assertZeros(side.zeros(SIZE).bytes);
    },
  },
  {
    name: 'a region of a region has its own zone, key and rights, and outlives the first',
    async client(side) {
      const ep = await side.establish();
      const remote = await side.oobReceiveRemote();
      assertPattern((await ep.read(side.zeros(SIZE), remote)).segment.bytes, 1);
      await expectAccessError(ep, ep.write(side.zeros(8), remote));
    },
    async server(side) {
      const zone = side.own(side.ia.createProtectionZone());
      const ep = await side.establish(side.own(zone.createEndpoint()));
      const first = side.zeros(SIZE, READ_WRITE);
      const second = side.own(zone.register(first, { access: ['remote-read'] }));
      assert.notEqual(second.remote().key, first.remote().key);
      first.bytes.set(pattern(SIZE, 1));
      first.close();
      side.oobSendRemote(second.remote());
      await expectEnd(ep);
      assertPattern(second.bytes, 1);
    },
  },
  {
    name: 'those who give the same cookie share the pages, until the last one closes',
    async client(side) {
      const ep = await side.establish();
      const cookie = randomUUID();
      const mine = side.own(side.pz.allocateShared(cookie, SIZE));
      mine.bytes.set(pattern(SIZE, 1));
      side.oobSend(cookie);
      const remote = await side.oobReceiveRemote();
      await ep.write(side.filled(SIZE, 2), remote);
      assertPattern((await ep.read(side.zeros(SIZE), remote)).segment.bytes, 2);
      assertPattern(mine.bytes, 2);
      mine.close();
      await side.barrier();
      await side.barrier();
      assertZeros(side.own(side.pz.allocateShared(cookie, SIZE)).bytes);
    },
    async server(side) {
      await side.establish();
      const mine = side.own(
        side.pz.allocateShared(await side.oobReceive<string>(), SIZE, READ_WRITE),
      );
      assertPattern(mine.bytes, 1);
      side.oobSendRemote(mine.remote());
      await side.barrier();
      assertPattern(mine.bytes, 2);
      mine.close();
      await side.barrier();
    },
  },
  {
    name: 'a zero-based region starts at address 0, and still serves local work',
    needs: ['zeroBasedRegions'],
    async client(side) {
      const ep = await side.establish();
      const remote = await side.oobReceiveRemote();
      assert.equal(remote.address, 0n);
      const sink = side.zeros(SIZE, { zeroBased: true });
      await ep.write(side.filled(100, 2, { zeroBased: true }), remote.slice(5000));
      await ep.read(sink, remote);
      const expected = pattern(SIZE, 1);
      expected.set(pattern(100, 2), 5000);
      assertBytes(sink.bytes, expected);
    },
    async server(side) {
      await side.establish();
      side.oobSendRemote(side.filled(SIZE, 1, { ...READ_WRITE, zeroBased: true }).remote());
    },
  },
  {
    name: 'what the adapter says it lacks is refused as not supported',
    async client(side) {
      const ep = await side.establish();
      const remote = await side.oobReceiveRemote();
      const { ia, pz } = side;
      const memory = side.zeros(8);
      const attempts = {
        zeroBasedRegions: () => side.zeros(8, { zeroBased: true }),
        solicitedNotification: () => side.dispatcher({ notify: 'solicited' }),
        windows: () => side.own(pz.createRemoteRegion()),
        endpointWindows: () => side.own(pz.createRemoteRegion({ endpoint: ep })),
        maxSharedQueueDepth: () => side.own(pz.createSharedReceiveQueue()),
        immediateData: () => ep.write(memory, remote, { immediate: 1 }),
        atomics: () => ep.fetchAdd(memory, remote, 1),
      };
      for (const [name, attempt] of Object.entries<() => unknown>(attempts)) {
        if (ia.attributes[name as keyof typeof attempts]) continue;
        await assert.rejects(Promise.resolve().then(attempt), {
          code: 'DAT_MODEL_NOT_SUPPORTED',
          message: new RegExp(name),
        });
      }
      assertPattern((await ep.read(memory, remote)).segment.bytes, 1);
    },
    server: offering(8),
  },
];
