import assert from 'node:assert/strict';
import { setImmediate as turn } from 'node:timers/promises';
import test from 'ava';
import fc from 'fast-check';
import { DatError } from 'udapl';
import { fuzzSettings } from '../../fuzz-settings.js';
import { quickOrFull } from '../../matrix.js';
import { header, plainSocket, QKEY, words } from './plain-udp.js';
import { runCase } from './suite/world.js';
import { worldOf } from './world-of.js';

process.env.UDAPL_ADAPTER = 'soft';

const packet = fc
  .tuple(
    fc.oneof(fc.nat(6).map(header), fc.uint8Array({ maxLength: 4 })),
    fc.constantFrom(words(QKEY), words(0), words(0xffffffff), words()),
    fc.constantFrom(0, 3, 4, 8, 68, 69, 188, 189, 4100, 4101, 9000),
    fc.nat(255),
  )
  .map(([start, key, length, byte]) => Buffer.concat([start, key, Buffer.alloc(length, byte)]));

test.serial('no packet reaches past a receive, or stops an endpoint or a service', async (t) => {
  const w = worldOf(t);
  const plain = await plainSocket(t);
  const { listener, target } = await w.listener({ portSpace: 'udp' });
  const { endpoint } = listener;
  listener.requests$.subscribe((request) => void request.accept({ endpoint }));
  const memory = w.memory(listener, 192);
  const property = fc.asyncProperty(packet, async (bytes) => {
    memory.bytes.fill(0xa5);
    const receive = () => endpoint.receive(memory.segment(64, 64)).catch((error) => error);
    while (endpoint.receivesAvailable > endpoint.attributes.maxReceives - 2)
      arrivals.push(receive());
    await plain.send([bytes], target.port);
    await plain.send([bytes], endpoint.local.queuePair);
    await plain.send([header(1), words(QKEY, 0x12345678)], endpoint.local.queuePair);

    const good =
      bytes.length >= 12 &&
      bytes.length <= 12 + 4096 &&
      [0, 1].some((kind) =>
        bytes.subarray(0, 8).equals(Buffer.concat([header(kind), words(QKEY)])),
      );
    if (good) {
      const { status, length } = await arrivals.shift();
      assert.deepEqual(
        [status, length],
        bytes.length > 76 ? ['local-length', undefined] : ['success', bytes.length - 12],
      );
    }
    assert.equal((await arrivals.shift()).immediate, 0x12345678);
    assert.ok(memory.bytes.every((byte, at) => byte === 0xa5 || (at >= 64 && at < 128)));
  });
  const arrivals = [];
  await fc.assert(property, fuzzSettings(200));
  await t.notThrowsAsync(w.udp().connect(target));
});

/** Each is given an id and where the listener is. None waits for the one before. */
const CALLS = {
  bind: (id, { host }) => id.bind({ host }),
  bindEverywhere: (id) => id.bind(),
  listen: (id) => id.listen(),
  resolveAddress: (id, target) => id.resolveAddress(target),
  resolveRoute: (id) => id.resolveRoute(),
  connect: (id) => id.connect(),
  dial: (id, target) => id.connect(target),
  dialBriefly: (id, target) => id.connect({ ...target, timeout: 0 }),
  endpoint: async (id) => id.endpoint,
  closeEndpoint: async (id) => id.endpoint.close(),
  accept: (id) => id.accept(),
  reject: (id) => id.reject(),
  disconnect: (id) => id.disconnect?.(),
  join: (id) => id.join?.('239.255.0.9', { sendOnly: true }),
  close: (id) => id.close(),
};

const FINAL = ['failed', 'closed'];

const step = fc.record({
  // Most steps should get somewhere.
  call: fc.oneof(fc.constantFrom(...Object.keys(CALLS)), fc.constantFrom('dial', 'accept')),
  which: fc.nat(5),
  pause: fc.constantFrom(0, 1, 4, 'turn', 'turn'),
});

test.serial(
  'any calls in any order settle, fail only with a DatError, and leak nothing',
  async (t) => {
    const portSpaces = fc.constantFrom('tcp', 'udp');
    const steps = fc.array(step, { minLength: 4, maxLength: 30 });
    const property = fc.asyncProperty(portSpaces, steps, (portSpace, plan) =>
      runCase(
        async (w) => {
          const { listener, target } = await w.listener({ portSpace });
          const ids = [w.id({ portSpace }), w.id({ portSpace })];
          listener.requests$.subscribe((request) => ids.push(w.adopt(request)));
          const outcomes = [];
          const over = new Set();
          for (const { call, which, pause } of plan) {
            const id = ids.at(-1 - (which % ids.length));
            outcomes.push(
              Promise.resolve(CALLS[call](id, target)).then(
                () => undefined,
                (error) => error,
              ),
            );
            if (pause === 'turn') await turn();
            else for (let tick = 0; tick < pause; tick++) await undefined;
            for (const each of ids) {
              if (FINAL.includes(each.state)) over.add(each);
              else assert.ok(!over.has(each), `an id came back as '${each.state}'`);
            }
          }
          await w.close();
          for (const error of await Promise.all(outcomes)) {
            assert.ok(error === undefined || error instanceof DatError, error);
          }
        },
        { host: '127.0.0.1' },
      ),
    );
    await t.notThrowsAsync(fc.assert(property, fuzzSettings(quickOrFull(40, 200))));
  },
);
