/** How the library shares its thread: the event loop, async contexts and diagnostics channels. */
import { AsyncLocalStorage, executionAsyncId } from 'node:async_hooks';
import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { setImmediate } from 'node:timers/promises';
import test from 'ava';
import { watchAdapters } from 'udapl';
import { getProvider, registerProvider } from 'udapl/provider';
import { connect, until } from '../helpers.js';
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

test.serial('subscribing turns on no promise hook', async (t) => {
  const { a } = await pair(t);
  const id = await new Promise((resolve) => {
    a.evd.events$.subscribe(() => void Promise.resolve().then(() => resolve(executionAsyncId())));
    a.ep.postReceive(a.lmr);
    a.ep.close();
  });
  t.is(id, 0);
});

test('every handler runs in the context in which it subscribed', async (t) => {
  const storage = new AsyncLocalStorage();
  const { ia, pz } = open(t);
  const seen = new Set();
  const note = (what, owner) => () => seen.add(`${what} of ${owner} in ${storage.getStore()}`);
  const cno = ia.createNotificationObject();
  const withAgent = ia.createNotificationObject();
  const dispatchers = [undefined, cno, withAgent].map((notificationObject) =>
    ia.createEventDispatcher({ notificationObject }),
  );
  const ep = pz.createEndpoint();
  const point = ia.listen();
  const streams = {
    dispatcher: dispatchers[0].events$,
    cno: cno.events$,
    state: ep.state$,
    requests: point.requests$,
  };
  const expected = ['agent of first in first'];
  const watching = [];
  for (const owner of ['first', 'second', undefined]) {
    storage.run(owner, () => {
      for (const [name, stream] of Object.entries(streams)) {
        stream.subscribe({ next: note(name, owner), complete: note(`${name} end`, owner) });
        expected.push(`${name} of ${owner} in ${owner}`, `${name} end of ${owner} in ${owner}`);
      }
      watching.push(watchAdapters().subscribe(note('adapters', owner)));
      expected.push(`adapters of ${owner} in ${owner}`);
    });
  }
  storage.run('first', () => (withAgent.agent = note('agent', 'first')));

  await storage.run('intruder', async () => {
    for (const dispatcher of dispatchers) dispatcher.post();
    registerProvider({ ...getProvider('soft'), name: 'none', list: () => [] })();
    await connect(ep, pz.createEndpoint());
    const attempt = pz.createEndpoint().connect({ port: point.port });
    await until(() => ia.resources()['connection-request'] > 0 && seen.size >= 16);
    ia.close();
    await t.throwsAsync(attempt);
  });
  await until(() => seen.size >= expected.length);
  for (const subscription of watching) subscription.unsubscribe();
  t.deepEqual([...seen].sort(), expected.sort());
});

function record(t, name, describe) {
  const seen = [];
  const listener = (message) => seen.push(describe(message));
  subscribe(name, listener);
  t.teardown(() => unsubscribe(name, listener));
  return seen;
}

test.serial('lifecycle events are published', async (t) => {
  const opened = record(t, 'udapl:open', ({ resource }) => resource);
  const closed = record(t, 'udapl:close', ({ resource }) => resource);
  const states = record(t, 'udapl:state', (message) => message);
  const faults = record(t, 'udapl:async-event', ({ event }) => event);

  const { ia, a, b } = await pair(t);
  const stale = b.lmr.remote();
  b.lmr.close();
  await t.throwsAsync(a.ep.write(a.lmr, stale), { code: 'DAT_DTO_ERR_REMOTE_ACCESS' });
  ia.close();
  await setImmediate();

  t.is(opened[0], ia);
  t.is(closed.at(-1), ia);
  t.is(closed.length, opened.length);
  t.true(opened.every((resource) => closed.includes(resource)));
  t.deepEqual(
    states.filter(({ endpoint }) => endpoint === a.ep).map(({ state }) => state),
    ['active-connection-pending', 'connected', 'disconnected'],
  );
  t.deepEqual(
    faults.filter(({ endpoint }) => endpoint === a.ep).map(({ type }) => type),
    ['endpoint-broken'],
  );
});
