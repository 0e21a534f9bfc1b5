import { setTimeout as sleep } from 'node:timers/promises';
import test from 'ava';
import { failureOf, range, yieldsToEventLoop } from '../../../helpers.js';
import { outcomeOf } from '../hostile.js';
import { isPending, jobFor, onEach } from '../jobs.js';
import { KINDS, windowsOf } from '../window-kinds.js';

const INVALID_STATE = 'DAT_INVALID_STATE';

/** The state word of the lock on a rank's part: see lock.ts. */
async function stateOf(window, rank) {
  const { access } = window.targets.at(rank);
  const [state] = await window.targets.at(rank).run(access.atomics(1, 0, [0n])).promise;
  return state;
}

async function untilQueued(window, rank, count) {
  while ((await stateOf(window, rank)) >> 42n !== BigInt(count)) await sleep(1);
}

for (const [name, kind] of Object.entries(KINDS)) {
  const setUp = async (t, size) => {
    const worlds = await jobFor(t, size, kind.job);
    return [worlds, await windowsOf(worlds, Int32Array, 1, kind.window)];
  };

  test.serial(
    `${name}: readers share a lock, and do not pass a writer that is queued`,
    async (t) => {
      const [worlds, [a, b, writer, late]] = await setUp(t, 4);
      await onEach([a, b], (window) => window.lock(0, { shared: true }));
      const writing = writer.lock(0);
      await untilQueued(a, 0, 1);
      const reading = late.lock(0, { shared: true });
      await a.unlock(0);
      t.true(await isPending(Promise.race([writing, reading]), worlds));
      // Another rank's part has a lock of its own, and accumulates need none.
      await a.lock(1);
      await a.accumulate(1, 'sum', { to: 0 });
      await onEach([a, b], (window) => window.unlock(window === a ? 1 : 0));
      await writing;
      await untilQueued(a, 0, 1);
      void writer.put(7, { to: 0 });
      await writer.unlock(0);
      t.is(a.data[0], 7);
      await reading;
      await late.unlock(0);
      t.is(await stateOf(a, 0), 0n);
    },
  );

  test.serial(
    `${name}: a wait that is called off leaves the queue, and holds nothing`,
    async (t) => {
      const [, [holder, quitter, next]] = await setUp(t, 3);
      await holder.lock(0);
      const timedOut = await failureOf(quitter.lock(0, { timeout: 1 }));
      t.deepEqual([timedOut.code, timedOut.completion], ['DAT_TIMEOUT_EXPIRED', undefined]);
      const controller = new AbortController();
      const aborted = outcomeOf(quitter.lock(0, { signal: controller.signal }));
      await untilQueued(holder, 0, 1);
      const waiting = next.lock(0);
      await untilQueued(holder, 0, 2);
      controller.abort();
      t.is(await aborted, 'DAT_ABORT');
      t.is(await outcomeOf(quitter.unlock(0)), INVALID_STATE);
      await holder.unlock(0);
      await waiting;
      void next.unlock(0);
      await next.lock(0);
      await next.unlock(0);
      // The lock is free, so this one is called off while it is being granted, or after.
      const late = new AbortController();
      const raced = outcomeOf(quitter.lock(0, { signal: late.signal }));
      late.abort();
      if ((await raced) === 'ok') await quitter.unlock(0);
      await holder.lock(0);
      await holder.unlock(0);
      await onEach([holder, quitter, next], (window) => window.close());
    },
  );

  test.serial(`${name}: finalize and disposal release locks, and end a wait for one`, async (t) => {
    const [worlds, [a, b, c]] = await setUp(t, 3);
    await a.lock(0);
    const abandoned = outcomeOf(b.lock(0));
    await untilQueued(a, 0, 1);
    const waiting = c.lock(0);
    void worlds[1].finalize();
    t.is(await abandoned, INVALID_STATE);
    void a.put(5, { to: 0 });
    void worlds[0].finalize();
    await waiting;
    // The target still serves its window while it waits in finalize.
    t.is(await c.fetchAccumulate(1, 'sum', { to: 0 }), 5);

    const [, windows] = await setUp(t, 2);
    await windows[0].lock(1);
    const disposed = windows[0][Symbol.asyncDispose]();
    await windows[1].lock(1);
    await t.notThrowsAsync(Promise.all([disposed, windows[1][Symbol.asyncDispose]()]));
  });

  test.serial(`${name}: when the holder fails, those that wait are told`, async (t) => {
    const [worlds, [a, b]] = await setUp(t, 2);
    await a.lock(1);
    const waiting = b.lock(1);
    await untilQueued(a, 1, 1);
    worlds[0].job.fail(0, 'was made to fail');
    await t.throwsAsync(waiting, { name: 'RankFailedError', message: /rank 0 was made to fail/ });
    await t.notThrowsAsync(onEach([a, b], (window) => window.close()));
  });

  test.serial(`${name}: a loop of calls that end at once shares the event loop`, async (t) => {
    const [, [window]] = await setUp(t, 1);
    t.true(await yieldsToEventLoop(() => window.accumulate(1, 'sum', { to: 0 })));
    t.true(await yieldsToEventLoop(() => window.lock(0).then(() => window.unlock(0))));
  });
}

test.serial('misuse of a lock is refused, and changes nothing', async (t) => {
  const worlds = await jobFor(t, 2);
  const [a, b] = await windowsOf(worlds, Int32Array, 1);
  await a.lock(1, { shared: true });
  const waiting = b.lock(1);
  for (const [call, code, message] of [
    [() => a.unlock(0), INVALID_STATE, /does not hold the lock on rank 0$/],
    [() => a.lock(1, { shared: true }), INVALID_STATE, /already holds the lock on rank 1/],
    [() => a.close(), INVALID_STATE, /has locked rank 1; unlock it before closing/],
    [() => b.lock(1), INVALID_STATE, /already waits for the lock on rank 1/],
    [() => b.unlock(1), INVALID_STATE, /await lock\(\) first/],
    [() => b.close(), INVALID_STATE, /has locked rank 1/],
    [() => a.lock(2), 'DAT_INVALID_PARAMETER', /rank must be a rank from 0 to 1/],
    [() => a.lock(), 'DAT_INVALID_PARAMETER', /not undefined/],
    [() => a.lock(0, { shared: 1 }), 'DAT_INVALID_PARAMETER', /shared must be true or false/],
    [() => a.lock(0, { exclusive: true }), 'DAT_INVALID_PARAMETER', /exclusive/],
    [() => a.lock(0, { signal: AbortSignal.abort() }), 'DAT_ABORT', /aborted/],
  ]) {
    await t.throwsAsync(call, { code, message });
  }
  await Promise.all([a.lock(null), a.unlock(null), a.unlock(1), waiting]);
  await b.unlock(1);
  await onEach([a, b], (window) => window.close());
});

test.serial('closing a communicator releases the locks of its windows', async (t) => {
  const comms = await onEach(await jobFor(t, 3), (world) => world.split(0));
  const windows = await windowsOf(comms, Int32Array, 1);
  await windows[0].lock(0);
  const waits = range(2).map((i) => outcomeOf(windows[i + 1].lock(0)));
  const closes = [comms[0].close(), comms[1].close()];
  t.deepEqual(await Promise.all(waits), [INVALID_STATE, 'ok']);
  await Promise.all([...closes, comms[2].close()]);
});
