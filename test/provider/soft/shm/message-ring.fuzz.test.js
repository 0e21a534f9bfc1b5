/** The message ring delivers any run of records, and stays in bounds whatever its memory holds. */
import test from 'ava';
import fc from 'fast-check';
import { ConnectionMemory } from '../../../../dist/provider/soft/shm/connection-memory.js';
import { ShmMessageRing } from '../../../../dist/provider/soft/shm/message-ring.js';
import { Termination } from '../../../../dist/provider/soft/shm/termination.js';
import { fuzzSettings } from '../../../fuzz-settings.js';
import { pattern } from '../../../helpers.js';
import { closeDescriptor, CONNECTION_MEMORY_SIZE, createSealedFile } from './raw-peer.js';

// From docs/shared-memory.md.
const RING_SIZE = 128 * 1024;
const MAX_BODY = 20 * 1024 - 8;
const LINE = 64;

/** Runs `check` with the two sides of a new ring. */
function withRings(check, ringIfAsleep = () => undefined, onReady = () => undefined) {
  const file = createSealedFile('udapl-test', CONNECTION_MEMORY_SIZE);
  const memories = [0, 1].map((side) => new ConnectionMemory(file, side));
  closeDescriptor(file);
  const owner = { ringIfAsleep, ringWithoutFence() {}, startPolling() {} };
  const rings = memories.map((memory) => new ShmMessageRing(memory, owner, onReady));
  try {
    return check(...rings, memories[0].messageRingOf(0));
  } finally {
    // Once for the ring, whose `close` would wait for a microtask: a long run has too many mappings.
    for (const memory of [...memories, ...memories]) memory.release();
  }
}

function put(ring, body, kind = 1) {
  const at = ring.reserve(kind, body.length);
  if (at !== -1) ring.bytes.set(body, at);
  ring.commit();
  return at !== -1;
}

function take(ring) {
  const at = ring.next();
  const record = at === -1 ? undefined : [ring.kind, ring.bytes.slice(at, at + ring.length)];
  ring.acknowledge();
  return record;
}

test('records of any length arrive in order, across the end of the ring and after a trim', (t) => {
  const length = fc.oneof(fc.nat(130), fc.nat(MAX_BODY), fc.constant(MAX_BODY));
  const step = fc.oneof({ arbitrary: length, weight: 4 }, fc.constantFrom('take', 'drain', 'trim'));
  const property = fc.property(fc.array(step, { maxLength: 120, size: 'max' }), (steps) =>
    withRings((producer, consumer) => {
      const unread = [];
      const takeOne = () => {
        const [actual, expected] = [take(consumer), unread.shift()];
        return (
          actual?.[0] === expected?.[0] && (!actual || !Buffer.compare(actual[1], expected[1]))
        );
      };
      const drain = () => [...unread, undefined].every(takeOne);
      const perform = (step, kind) => {
        if (step === 'take') return takeOne();
        if (step === 'drain') return drain();
        if (step === 'trim') return producer.trim() === (unread.length === 0);
        const body = pattern(step, kind);
        const fits = producer.fits(step);
        if (fits) unread.push([kind, body]);
        return put(producer, body, kind) === fits && (fits || unread.length >= 5);
      };
      return steps.every(perform) && drain();
    }),
  );
  t.notThrows(() => fc.assert(property, fuzzSettings(60)));
});

test('lazily committed records arrive whole by the next poll, and most of them before it', (t) => {
  const lengths = fc.array(fc.oneof(fc.nat(130), fc.nat(3000)), { maxLength: 400, size: 'max' });
  const property = fc.property(lengths, (all) =>
    withRings((producer, consumer) => {
      const received = [];
      const drain = () => {
        for (let record; (record = take(consumer));) received.push(record[1]);
      };
      const lags = all.map((length, i) => {
        producer.bytes.set(pattern(length, i), producer.reserve(1, length));
        producer.commitLazily();
        drain();
        return i + 1 - received.length;
      });
      producer.poll();
      drain();
      const isWhole = all.every((length, i) => !Buffer.compare(received[i], pattern(length, i)));
      return isWhole && received.length === all.length && Math.max(...lags) <= 4096 / LINE;
    }),
  );
  t.notThrows(() => fc.assert(property, fuzzSettings(40)));
});

test('an old body that holds the tickets of the next lap is not taken for a record', (t) =>
  withRings((producer, consumer) => {
    const size = 16 * 1024;
    for (let start = 0; start < RING_SIZE; start += size) {
      const body = new Int32Array((size - 8) / 4);
      for (let at = LINE; at < size; at += LINE) body[(at - 8) / 4] = RING_SIZE + start + at + 1;
      t.true(put(producer, new Uint8Array(body.buffer)));
      take(consumer);
    }
    let phantoms = 0;
    for (let at = 0; at < RING_SIZE; at += LINE) {
      put(producer, pattern(8));
      take(consumer);
      if (take(consumer) !== undefined) phantoms++;
    }
    t.is(phantoms, 0);
  }));

test('a full ring takes more only once the consumer has acknowledged', (t) =>
  withRings((producer, consumer) => {
    let count = 0;
    while (put(producer, pattern(56))) count++;
    t.is(count, RING_SIZE / LINE - 1);
    consumer.next();
    t.false(producer.fits(56));
    consumer.acknowledge();
    t.true(producer.fits(56));
  }));

test('a producer that sleeps for room is always woken while there is still work', (t) => {
  const lengths = fc.array(fc.nat(MAX_BODY), { minLength: 1, maxLength: 8 });
  const property = fc.property(lengths, fc.integer({ min: 1, max: 40 }), (cycle, batch) => {
    let [sent, taken, isRung, hasRoom] = [0, 0, false, true];
    const run = (producer, consumer) => {
      while (taken < 1000) {
        if (isRung) producer.poll();
        while (hasRoom && put(producer, new Uint8Array(cycle[sent % cycle.length]))) sent++;
        isRung = hasRoom = false;
        if (taken === sent) return false;
        for (let i = 0; i < batch && consumer.next() !== -1; i++) taken++;
        consumer.acknowledge();
      }
      return true;
    };
    return withRings(
      run,
      () => (isRung = true),
      () => (hasRoom = true),
    );
  });
  t.notThrows(() => fc.assert(property, fuzzSettings(20)));
});

test('any header gives a body inside the ring, or a violation', (t) => {
  const property = fc.property(fc.array(fc.integer(), { size: 'large' }), (headers) =>
    withRings((_, consumer, start) => {
      try {
        return headers.every((header) => {
          const at = start + (consumer.taken % RING_SIZE);
          consumer.view.setInt32(at, consumer.taken + 1, true);
          consumer.view.setInt32(at + 4, header & ~0x8000, true);
          return consumer.next() + consumer.length <= start + RING_SIZE + MAX_BODY + 8;
        });
      } catch (error) {
        return error instanceof Termination;
      }
    }),
  );
  t.notThrows(() => fc.assert(property, fuzzSettings(60)));
});
