/** The event queue, and the references, deadlines and turn timers that it stands beside. */
import { AsyncLocalStorage } from 'node:async_hooks';
import { once } from 'node:events';
import { createServer, connect } from 'node:net';
import test from 'ava';
import { firstValueFrom, lastValueFrom, take, toArray } from 'rxjs';
import { DatError } from 'udapl';
import { Deadline } from '../../dist/runtime/deadline.js';
import { engine, TurnTimer } from '../../dist/runtime/engine.js';
import { EventQueue } from '../../dist/runtime/event-queue.js';
import { LoopRef, withoutRef } from '../../dist/runtime/loop-ref.js';
import { range } from '../helpers.js';

/** Stands where the engine does, and counts what would keep the process alive. */
function countingParent() {
  const parent = { holds: 0, hold: () => parent.holds++, release: () => parent.holds-- };
  return parent;
}

function queueOf(count, ref = new LoopRef()) {
  const queue = new EventQueue(ref);
  const events = range(count).map((id) => ({ id }));
  for (const event of events) queue.push(event);
  return { queue, events };
}

const collect = (stream) => lastValueFrom(stream.pipe(toArray()));

test('a hold counts only while the object and those above it are referenced', (t) => {
  const parent = countingParent();
  const adapter = new LoopRef(parent);
  const dispatcher = new LoopRef(adapter);
  const steps = [
    [() => dispatcher.hold(), 1],
    [() => dispatcher.hold(), 1],
    [() => adapter.unref(), 0],
    [() => adapter.unref(), 0],
    [() => dispatcher.unref(), 0],
    [() => adapter.ref(), 0],
    [() => dispatcher.release(), 0],
    [() => dispatcher.ref(), 1],
    [() => dispatcher.ref(), 1],
    [() => dispatcher.release(), 0],
  ];
  for (const [step, holds] of steps) {
    step();
    t.is(parent.holds, holds, `${step}`);
  }
});

test('subscribers and waiting iterators hold the process, except through withoutRef', async (t) => {
  const parent = countingParent();
  const { queue } = queueOf(0, new LoopRef(parent));
  const unreferenced = queue.observable.pipe(withoutRef).subscribe();
  t.is(parent.holds, 0);
  const referenced = queue.observable.subscribe();
  t.is(parent.holds, 1);
  unreferenced.unsubscribe();
  t.is(parent.holds, 1);
  referenced.unsubscribe();
  t.is(parent.holds, 0);

  const step = queue.iterate().next();
  t.is(parent.holds, 1);
  queue.end();
  t.true((await step).done);
  t.is(parent.holds, 0);
});

test('events wait for a reader, and pass from one kind of reader to the next with no loss', async (t) => {
  const { queue, events } = queueOf(200);
  const taken = await collect(queue.observable.pipe(take(70)));
  taken.push(await queue.pull('The wait'));
  for await (const event of queue.iterate()) if (taken.push(event) === 100) break;
  queue.end();
  taken.push(...(await collect(queue.observable)));
  t.deepEqual(taken, events);
});

test('each subscriber gets every event, in its own context and never inside a push', async (t) => {
  const storage = new AsyncLocalStorage();
  const { queue } = queueOf(0);
  const seen = [];
  for (const name of ['a', 'b']) {
    storage.run(name, () =>
      queue.observable.subscribe(({ id }) => seen.push(`${name}${id} in ${storage.getStore()}`)),
    );
  }
  storage.run('pusher', () => range(2).forEach((id) => queue.push({ id })));
  t.deepEqual(seen, []);
  t.throws(() => queue.pull('The wait'), { code: 'DAT_INVALID_STATE' });
  queue.end();
  await collect(queue.observable);
  t.deepEqual(seen, ['a0 in a', 'b0 in b', 'a1 in a', 'b1 in b']);
});

test('a pull that times out or is aborted takes no event', async (t) => {
  const { queue } = queueOf(0);
  const controller = new AbortController();
  const aborted = queue.pull('The wait', { signal: controller.signal });
  const timedOut = queue.pull('The wait', { timeout: 0 });
  const patient = queue.pull('The wait');
  controller.abort();
  await t.throwsAsync(aborted, { code: 'DAT_ABORT' });
  await t.throwsAsync(timedOut, { code: 'DAT_TIMEOUT_EXPIRED' });
  t.false(queue.push({ id: 1 }));
  t.deepEqual(await patient, { id: 1 });
});

test('a failure reaches a reader after the events that were not taken back', async (t) => {
  const { queue, events } = queueOf(3);
  const error = new DatError('DAT_INTERNAL_ERROR', 'It broke');
  t.true(queue.remove(events[1]));
  queue.fail(error);
  const iterator = queue.iterate();
  t.is((await iterator.next()).value, events[0]);
  t.is((await iterator.next()).value, events[2]);
  await t.throwsAsync(iterator.next(), { is: error });
  await t.throwsAsync(firstValueFrom(queue.observable), { is: error });
});

test('a subscriber that keeps filling its queue does not starve the event loop', async (t) => {
  const { queue } = queueOf(1);
  let hasTurned = false;
  let count = 0;
  setImmediate(() => (hasTurned = true));
  queue.observable.subscribe(() => (hasTurned || ++count > 1e7 ? queue.end() : queue.push({})));
  await collect(queue.observable);
  t.true(hasTurned);
});

test.serial('an answer that came while our own thread was stalled meets a deadline', async (t) => {
  const server = createServer().listen(0, '127.0.0.1');
  await once(server, 'listening');
  const client = connect(server.address().port, '127.0.0.1');
  const [[peer]] = await Promise.all([once(server, 'connection'), once(client, 'connect')]);
  t.teardown(() => [client.destroy(), peer.destroy(), server.close()]);

  const expired = [];
  const met = Deadline.after(1, () => expired.push('met'));
  const missed = new Promise((resolve) => Deadline.after(2, () => resolve(expired.push('missed'))));
  client.on('data', () => met.cancel());
  // After this turn's poll for I/O, so that the timers run before the socket is read.
  setImmediate(() => {
    peer.write('answer');
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 20);
  });
  await missed;
  t.deepEqual(expired, ['missed']);
});

test.serial('a turn timer fires once for its last restart, and not after a cancel', async (t) => {
  const fired = [];
  const restarted = new TurnTimer(3, () => fired.push('restarted'));
  const cancelled = new TurnTimer(1, () => fired.push('cancelled'));
  cancelled.restart();
  restarted.restart();
  restarted.restart();
  cancelled.cancel();
  t.deepEqual(fired, []);
  await new Promise((resolve) => engine.afterEventLoop(resolve));
  t.deepEqual(fired, ['restarted']);
});

/** Runs a turn timer beside an idle device, and returns how it fired and the polls until then. */
async function runTurnTimer(turns) {
  let polls = 0;
  const device = {
    progress() {
      polls++;
      return false;
    },
    arm: () => false,
  };
  await new Promise((resolve) => engine.afterEventLoop(resolve));
  engine.add(device, 'interrupt');
  const fired = await new Promise((resolve) => {
    new TurnTimer(turns, (isEarly) => resolve({ isEarly, polls })).restart();
  });
  engine.remove(device);
  return fired;
}

test.serial('the engine does not poll on each turn while a turn timer is pending', async (t) => {
  const { polls } = await runTurnTimer(8);
  t.true(polls <= 1, `${polls} polls in 8 turns`);
});

test.serial('a long turn timer lets devices be polled, and fires early at a yield', async (t) => {
  const { isEarly, polls } = await runTurnTimer(2 ** 29);
  t.true(isEarly);
  t.true(polls > 0);
});
