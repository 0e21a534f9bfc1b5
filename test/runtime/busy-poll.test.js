/** A receive polls within its call only while the thread awaits one reply at a time. */
import test from 'ava';
import { engine } from '../../dist/runtime/engine.js';
import { range } from '../helpers.js';

const connection = (fields) => ({ spin: () => true, takeInput() {}, dispatch() {}, ...fields });

/** Returns how many of these waits were polled with success. */
const polled = (count, sourceOf) => range(count).filter((i) => engine.busyPoll(sourceOf(i))).length;

/** Runs `check` after the engine has chosen whether to spin. */
function inMode(mode, title, check) {
  test.serial(title, async (t) => {
    const device = { progress: () => false, arm: () => false };
    engine.add(device, mode);
    t.teardown(() => engine.remove(device));
    for (let i = 0; i < 10; i++) await new Promise((dispatch) => engine.schedule({ dispatch }));
    await check(t);
  });
}

inMode('busy', 'a run of waits for one connection is polled, but for an occasional probe', (t) => {
  const source = connection();
  t.is(
    polled(8, () => source),
    0,
  );
  t.is(
    polled(1025, () => source),
    1020,
  );
});

inMode('interrupt', 'an engine that does not spin never polls', (t) => {
  const source = connection();
  t.false(range(100).some(() => engine.busyPoll(source)));
});

inMode('busy', 'waits for two connections in turn are not polled', (t) => {
  const sources = [connection(), connection()];
  t.false(range(100).some((i) => engine.busyPoll(sources[i % 2])));
});

inMode('busy', 'a peer that is slow to reply gets few polls', (t) => {
  let spins = 0;
  const source = connection({ spin: () => ++spins < 0 });
  t.false(range(1000).some(() => engine.busyPoll(source)));
  t.true(spins > 0 && spins <= 1000 / 32, `${spins} spins`);
});

inMode('busy', 'one late reply does not end the polling, but two in a row do', (t) => {
  let isLate = false;
  const source = connection({ spin: () => !isLate });
  const pollsAfter = (lateReplies) => {
    polled(20, () => source);
    isLate = true;
    polled(lateReplies, () => source);
    isLate = false;
    return engine.busyPoll(source);
  };
  t.deepEqual([1, 2].map(pollsAfter), [true, false]);
});

inMode('busy', 'other work, or a second waiting call, ends the polling', (t) => {
  const source = connection();
  for (const interrupt of [() => engine.schedule(connection()), () => engine.stopBusyPolling()]) {
    polled(20, () => source);
    engine.schedule(source);
    t.true(engine.busyPoll(source));
    interrupt();
    t.false(engine.busyPoll(source));
  }
});

inMode('busy', 'input is never handled inside the handling of other input', async (t) => {
  const nested = [];
  const source = connection({ takeInput: () => nested.push(engine.busyPoll(source)) });
  polled(12, () => source);
  engine.takeInput(source);
  t.deepEqual(nested, [false]);
  await new Promise((resolve) => {
    source.dispatch = () => resolve(t.false(engine.busyPoll(source)));
    engine.schedule(source);
  });
});
