import { setImmediate } from 'node:timers/promises';
import test from 'ava';
import { until } from '../helpers.js';
import { open, pair, runProgram } from './helpers.js';

test('an idle engine makes no turns, unless it was asked to be busy', async (t) => {
  const { stdout, stderr } = await runProgram('idle');
  const { busy, ...others } = JSON.parse(stdout);
  t.deepEqual(others, { adaptive: 0, interrupt: 0 }, stderr);
  t.true(busy > 0);
});

test("a handler's exception is reported, and costs no event", async (t) => {
  const { stdout } = await runProgram('throwing-handler');
  const expected = { thrower: [1, 2, 3], other: [1, 2, 3], reported: ['from the handler'] };
  t.deepEqual(JSON.parse(stdout), expected);
});

/** Resolves when a timer has fired three times; a starved event loop never gets there. */
async function untilTimersFire(step) {
  let fired = 0;
  const timer = setInterval(() => fired++, 1);
  let steps = 0;
  for (; fired < 3; steps++) await step();
  clearInterval(timer);
  return steps;
}

for (const progress of ['adaptive', 'interrupt', 'busy']) {
  test.serial(`timers fire during an endless ping-pong: ${progress}`, async (t) => {
    const { a, b } = await pair(t, {}, { progress });
    const steps = await untilTimersFire(() => Promise.all([b.ep.receive(b.lmr), a.ep.send(a.lmr)]));
    t.true(steps > 0);
  });

  test.serial(`timers fire while every wait is answered at once: ${progress}`, async (t) => {
    const evd = open(t, { progress }).ia.createEventDispatcher();
    const steps = await untilTimersFire(() => {
      evd.post();
      return evd.wait();
    });
    t.true(steps > 0);
  });

  test.serial(`timers fire while a subscriber feeds itself: ${progress}`, async (t) => {
    const evd = open(t, { progress }).ia.createEventDispatcher();
    let events = 0;
    const subscription = evd.events$.subscribe(() => evd.post(events++));
    evd.post();
    await until(() => events > 0);
    const before = events;
    await untilTimersFire(() => setImmediate());
    subscription.unsubscribe();
    t.true(events > before);
  });
}

test.serial('ia.progress() alone delivers to subscribers', async (t) => {
  const { ia, a, b } = await pair(t);
  let length;
  b.evd.events$.subscribe((event) => (length = event.length));
  b.ep.postReceive(b.lmr);
  a.ep.postSend(a.lmr.segment(0, 5));
  // `until` would return to the event loop. The deadline only names a hang.
  const deadline = Date.now() + 60_000;
  while (length === undefined && Date.now() < deadline) ia.progress();
  t.is(length, 5);
});

test.serial('one signal serves many waits without a listener warning', async (t) => {
  const { a } = await pair(t, { maxReceives: 1 });
  const warnings = [];
  process.on('warning', (warning) => warnings.push(warning.name));
  const controller = new AbortController();
  const { signal } = controller;
  const waits = Array.from({ length: 100 }, () => a.ep.receive(a.lmr, { signal }).catch((e) => e));
  controller.abort('enough');
  const errors = await Promise.all(waits);
  // Warnings arrive in order, so any from the waits comes before this one.
  process.emitWarning('This one is expected', 'Last');
  await until(() => warnings.includes('Last'));
  t.true(errors.every(({ code, cause }) => code === 'DAT_ABORT' && cause === 'enough'));
  t.is(errors.filter((error) => 'completion' in error).length, 1);
  t.deepEqual(warnings, ['Last']);
});

test('microtasks that a descriptor starts run without waiting for another event', async (t) => {
  t.like(await runProgram('woken'), { status: 0, stdout: 'woken' });
});
