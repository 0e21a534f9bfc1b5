import assert from 'node:assert/strict';
import { concat, from, lastValueFrom, of, throwError, toArray } from 'rxjs';
import { pattern, range, until } from '../../../helpers.js';
import {
  ABORTED,
  BAD,
  collect,
  counter,
  drain,
  echo,
  heldCalls,
  LOST,
  settle,
  takeFrom,
  TIMED_OUT,
  watched,
} from './rig.js';

const inputsOf = ({ calls }) => calls.map(({ input }) => input);
const answer = ({ input, resolve }) => resolve(input);

/** A server with its held calls. */
async function startWorker(rig, options) {
  const { calls, hold } = heldCalls();
  const server = await rig.serve({ echo, hold }, options);
  return { server, port: server.port, calls };
}

async function startPool(rig, size) {
  const workers = await Promise.all(range(size).map(() => startWorker(rig)));
  const started = (count) => until(() => workers.flatMap(inputsOf).length >= count);
  return { workers, started, pool: await rig.pool(workers) };
}

export default {
  async 'each call or stream goes to the server that has the fewest open'(rig) {
    const { workers, started, pool } = await startPool(rig, 3);
    const loads = () => workers.map(({ calls }) => calls.length);
    const results = range(6).map((i) => pool.call('hold', i));
    await started(6);
    assert.deepEqual(loads(), [2, 2, 2]);
    workers[1].calls.forEach(answer);
    await Promise.all(inputsOf(workers[1]).map((i) => results[i]));
    results.push(pool.call('hold', 6), collect(pool.stream('hold', 7)));
    await started(8);
    assert.deepEqual(loads(), [2, 4, 2]);
    for (const { calls } of workers) calls.forEach(answer);
    assert.deepEqual(await Promise.all(results), [...range(7), [7]]);
  },

  async 'a pool fails only if no server answers, and keeps trying the others'(rig) {
    const [live, late] = [await startWorker(rig), await startWorker(rig)];
    await late.server.close();
    await assert.rejects(rig.pool([late]), { code: 'DAT_CONNECTION_EVENT_NON_PEER_REJECTED' });
    const pool = await rig.pool([late, live]);
    assert.equal(await pool.add({ port: late.port }), false);
    assert.equal(await pool.call('echo', 1), 1);
    await pool.remove({ port: live.port });
    const call = pool.call('echo', 2);
    await startWorker(rig, { port: late.port });
    assert.equal(await call, 2);
  },

  async 'a server can be added, and removed once its open calls have finished'(rig) {
    const [first, second] = [await startWorker(rig), await startWorker(rig)];
    const pool = await rig.pool([]);
    const waiting = pool.call('hold', 'waiting');
    for (const { port } of [first, first, second]) assert.equal(await pool.add({ port }), true);
    assert.equal(rig.adapter.counters().established, 4);
    await until(() => first.calls.length === 1);

    let isRemoved = false;
    const removed = pool.remove({ port: first.port }).then(() => (isRemoved = true));
    const results = Promise.all(range(3).map((i) => pool.call('hold', i)));
    await until(() => second.calls.length === 3);
    assert.equal(isRemoved, false);
    for (const { calls } of [first, second]) calls.forEach(answer);
    assert.deepEqual([await waiting, await results, await removed], ['waiting', range(3), true]);
    await until(() => rig.adapter.resources().endpoint === 2);
    await pool.remove({ port: first.port });
    await assert.rejects(pool.add({ port: 0 }), BAD);
    await pool.close();
    await assert.rejects(pool.add({ port: first.port }), ABORTED);
  },

  async 'a map takes an iterable, an async iterable or an Observable'(rig) {
    const { pool } = await startPool(rig, 2);
    const items = [undefined, pattern(20_000), ...range(rig.isEmulated ? 70 : 3000)];
    const results$ = pool.map$('echo', items).pipe(toArray());
    assert.deepEqual(
      [await lastValueFrom(results$), await lastValueFrom(results$)],
      [items, items],
    );
    for (const source of [counter(items.length, (i) => items[i]), from(items)]) {
      assert.deepEqual(await collect(pool.map('echo', source, { concurrency: 5 })), items);
    }
    assert.deepEqual(await collect(pool.map('echo', [])), []);
    await assert.rejects(pool.map('echo', 5).next(), BAD);
    await assert.rejects(pool.map('absent', [1]).next(), BAD);
    for (const options of [{ concurrency: 0 }, { ordered: 1 }, { retries: -1 }, { window: 1 }]) {
      await assert.rejects(pool.map('echo', [1], options).next(), BAD);
    }
  },

  async 'results come in the order of the items, or as they finish'(rig) {
    const { workers, started, pool } = await startPool(rig, 1);
    for (const [ordered, expected] of [
      [undefined, [0, 1, 2, 3]],
      [false, [3, 2, 1, 0]],
    ]) {
      const results = collect(pool.map('hold', range(4), { ordered }));
      await started(4);
      workers[0].calls.splice(0).reverse().forEach(answer);
      assert.deepEqual(await results, expected);
    }
  },

  async 'a map pulls its source only as results are taken'(rig) {
    const { pool } = await startPool(rig, 1);
    for (const concurrency of [1, 4, undefined]) {
      const source = counter();
      const results = pool.map('echo', source, { concurrency });
      assert.deepEqual(await takeFrom(results, 3), [0, 1, 2]);
      const limit = 3 + (concurrency ?? 64);
      await until(() => source.pulled >= limit);
      await settle(pool);
      assert.equal(source.pulled, limit);
      await results.return();
      await until(() => source.hasEnded);
    }
  },

  async "a lost server's items go to another, but its plain calls do not"(rig) {
    const { workers, started, pool } = await startPool(rig, 2);
    const items = range(6).map((i) => (i < 4 ? i : pattern(20_000, i)));
    const results = collect(pool.map('hold', items));
    const calls = Promise.allSettled([pool.call('hold', 'plain'), pool.call('hold', 'plain')]);
    await started(8);
    const [lost, survivor] = workers;
    lost.calls[0].resolve(lost.calls[0].input);
    await Promise.all([settle(pool), settle(pool)]);
    await lost.server.close({ timeout: 0 });
    await started(8 + 2);
    await settle(pool);
    const redelivered = inputsOf(lost).filter((input, i) => i > 0 && input !== 'plain');
    assert.deepEqual(inputsOf(survivor).slice(4), redelivered);
    survivor.calls.forEach(answer);
    assert.deepEqual(await results, items);
    const failed = (await calls).filter(({ reason }) => reason !== undefined);
    assert.equal(failed.length, 1);
    assert.match(failed[0].reason.code, LOST.code);
  },

  async 'an item is sent again only as often as retries allows'(rig) {
    const { workers, started, pool } = await startPool(rig, 1);
    const [worker] = workers;
    for (const retries of [undefined, 0, 1]) {
      await assert.rejects(pool.map('hold', [0], { timeout: 5, retries }).next(), TIMED_OUT);
      await settle(pool);
      const attempts = worker.calls.splice(0);
      assert.equal(attempts.length, 1 + (retries ?? 3));
      assert.ok(attempts.every(({ signal }) => signal.aborted));
      attempts.forEach(answer);
    }
    const result = pool.map('hold', [0], { retries: 0 }).next();
    await started(1);
    await worker.server.close({ timeout: 0 });
    await assert.rejects(result, LOST);
  },

  async 'an item that a closing server has refused costs no retry'(rig) {
    const { workers, pool } = await startPool(rig, 2);
    const { items$, subscribers } = watched();
    const results = collect(pool.map('echo', items$, { retries: 0 }));
    const held = Promise.all([pool.call('hold', 0), pool.call('hold', 1)]);
    await until(() => workers.every(({ calls }) => calls.length === 1));
    const closed = workers[0].server.close();
    for (const i of range(6)) subscribers[0].next(i);
    subscribers[0].complete();
    assert.deepEqual(await results, range(6));
    for (const { calls } of workers) calls.forEach(answer);
    await Promise.all([held, closed]);
  },

  async "a handler's error is not retried, and ends a map after the results before it"(rig) {
    const { workers, started, pool } = await startPool(rig, 1);
    const { calls } = workers[0];
    const source = counter();
    const outcome = drain(pool.map('hold', source, { concurrency: 4 }));
    await started(4);
    // Even one that looks like the loss of a connection.
    calls[2].reject(Object.assign(new Error('bad item'), { code: 'DAT_CONNECTION_EVENT_BROKEN' }));
    await settle(pool);
    calls.slice(0, 2).forEach(answer);
    const { items, error } = await outcome;
    assert.deepEqual([items, error.message], [[0, 1], 'bad item']);
    await until(() => source.hasEnded && calls[3].signal.aborted);
    assert.deepEqual(inputsOf(workers[0]), range(4));

    const cause = new Error('bad source');
    const failing$ = concat(
      of(1, 2),
      throwError(() => cause),
    );
    assert.deepEqual(await drain(pool.map('echo', failing$)), { items: [1, 2], error: cause });
  },

  async 'leaving, aborting or closing a map cancels its calls and its source'(rig) {
    const { workers, started, pool } = await startPool(rig, 1);
    const { calls } = workers[0];
    const { items$, subscribers } = watched();
    const controller = new AbortController();
    const subscription = pool.map$('hold', items$).subscribe();
    const ends = [{ signal: controller.signal }, {}].map((options) =>
      assert.rejects(pool.map('hold', items$, options).next(), ABORTED),
    );
    for (const subscriber of subscribers) subscriber.next(0);
    await started(3);
    const ways = [() => subscription.unsubscribe(), () => controller.abort(), () => pool.close()];
    for (const [i, leave] of ways.entries()) {
      assert.deepEqual([subscribers[i].closed, calls[i].signal.aborted], [false, false]);
      await leave();
      await until(() => subscribers[i].closed && calls[i].signal.aborted);
    }
    await Promise.all(ends);
  },
};
