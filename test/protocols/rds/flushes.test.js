import { setImmediate as turn } from 'node:timers/promises';
import test from 'ava';
import { Flushes } from '../../../dist/protocols/rds/flushes.js';
import { range } from '../../helpers.js';

const permutations = (items) =>
  items.length === 0
    ? [[]]
    : items.flatMap((item, at) => permutations(items.toSpliced(at, 1)).map((r) => [item, ...r]));

test('in every order of events, a flush resolves with the last message before it', async (t) => {
  // Flush number `at` follows this many of the three messages.
  const BEFORE = [1, 2, 2, 3];
  for (const events of permutations([0, 1, 2, 'abort 0', 'abort 1', 'abort 3'])) {
    const flushes = new Flushes();
    const [actual, expected] = range(2).map(() => BEFORE.map(() => 'pending'));
    const controllers = BEFORE.map((before, at) => {
      const controller = new AbortController();
      flushes.add(before, before, { signal: controller.signal }).then(
        () => (actual[at] = 'resolved'),
        () => (actual[at] = 'aborted'),
      );
      return controller;
    });
    const unsettled = new Set(range(3));
    for (const event of events) {
      if (unsettled.delete(event)) flushes.settled(event);
      else controllers[event.at(-1)].abort();
      BEFORE.forEach((before, at) => {
        if (expected[at] !== 'pending') return;
        if (event === `abort ${at}`) expected[at] = 'aborted';
        else if (Math.min(...unsettled) >= before) expected[at] = 'resolved';
      });
      await turn();
      t.deepEqual(actual, expected, `${events}`);
    }
  }
});

test('flushes that expire behind a waiting one do not accumulate', async (t) => {
  const flushes = new Flushes();
  const first = flushes.add(1, 1, {});
  for (const issued of range(100).map((index) => index + 2)) {
    const controller = new AbortController();
    const flush = flushes.add(issued, issued, { signal: controller.signal });
    controller.abort();
    await t.throwsAsync(flush, { code: 'DAT_ABORT' });
    t.true(flushes.queue.length <= 2);
  }
  flushes.settled(0);
  await first;
});
