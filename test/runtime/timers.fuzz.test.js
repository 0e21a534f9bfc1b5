import test from 'ava';
import fc from 'fast-check';
import { now, Timer } from '../../dist/runtime/timers.js';
import { fuzzSettings } from '../fuzz-settings.js';

const after = (delay) => new Promise((resolve) => Timer.after(delay, resolve));

test('timers fire once, in order and never early, unless they are cancelled', async (t) => {
  const plans = fc.array(fc.record({ delay: fc.integer({ min: 1, max: 12 }), cut: fc.boolean() }), {
    minLength: 1,
    maxLength: 60,
    size: 'max',
  });
  const property = fc.asyncProperty(plans, async (plan) => {
    const fired = [];
    const entries = plan.map(({ delay, cut }) => {
      const entry = { cut, earliest: now() + delay };
      entry.timer = Timer.after(delay, () => fired.push({ entry, at: now() }));
      entry.latest = now() + delay;
      return entry;
    });
    for (const { cut, timer } of entries) if (cut) timer.cancel();
    await after(13);
    t.is(fired.length, plan.filter(({ cut }) => !cut).length);
    t.true(fired.every(({ entry, at }) => !entry.cut && at >= entry.earliest));
    t.true(fired.slice(1).every(({ entry }, i) => entry.latest >= fired[i].entry.earliest));
  });
  await fc.assert(property, fuzzSettings(40));
});

test('a timer repeats or is refreshed until it is cancelled', async (t) => {
  const counts = { every: 0, refreshed: 0 };
  await new Promise((resolve) => {
    const timer = Timer.every(1, () => ++counts.every === 3 && resolve(timer.cancel()));
  });
  await new Promise((resolve) => {
    const timer = Timer.after(1, () => {
      if (++counts.refreshed === 3) resolve(timer.cancel());
      timer.refresh();
    });
  });
  await after(10);
  t.deepEqual(counts, { every: 3, refreshed: 3 });
});
