/** What meets at the edges of RPC: closes, Node streams, stuck servers and late aborts. */
import assert from 'node:assert/strict';
import { createReadStream } from 'node:fs';
import { PassThrough } from 'node:stream';
import test from 'ava';
import { lastValueFrom, range as range$, Subject, tap } from 'rxjs';
import { listen } from 'udapl/channel';
import { connect, connectPool, expose, serve } from 'udapl/rpc';
import { range, until } from '../../helpers.js';
import {
  ABORTED,
  BAD,
  collect,
  drain,
  echo,
  heldCalls,
  Rig,
  settle,
  takeFrom,
} from './suite/rig.js';

const checks = {
  async 'a graceful close delivers its results to a client that is using remote memory'(rig) {
    const handle = expose(new Uint8Array(64), { access: ['read', 'write'] });
    const { calls, hold } = heldCalls();
    const { server, client } = await rig.open({ hold, memory: () => handle }, {}, { window: 4096 });
    const memory = await client.call('memory');
    const results = range(200).map(() => client.call('hold'));
    await until(() => calls.length === 200);
    const access = assert.rejects(async () => {
      for (;;) await memory.write(await memory.read());
    });
    const closed = server.close();
    for (const { resolve } of calls) resolve('x'.repeat(16_000));
    assert.equal((await Promise.all(results)).join('').length, 200 * 16_000);
    await Promise.all([closed, access]);
  },

  async 'a Node stream that nobody reads to its end is destroyed, and its error is caught'(rig) {
    const streams = [];
    const track = (stream) => (streams.push(stream), stream);
    const missing = () => track(createReadStream(new URL('no-such-file', import.meta.url)));
    const { calls, hold } = heldCalls();
    const { client } = await rig.open({ missing, hold, idle: () => track(new PassThrough()) });
    await assert.rejects(client.call('missing'), BAD);
    await assert.rejects(client.stream('missing').next(), { code: 'ENOENT' });
    const subscriptions = ['idle', 'hold'].map((name) => client.stream$(name).subscribe());
    await until(() => calls.length === 1);
    for (const subscription of subscriptions) subscription.unsubscribe();
    await until(() => calls[0].signal.aborted);
    calls[0].resolve(missing());
    await until(() => streams.every(({ closed }) => closed));
    assert.equal(streams.length, 4);
  },

  async 'a subscriber cannot keep the server in an endless synchronous Observable'(rig) {
    const { client } = await rig.open({ count: () => range$(0, Infinity) });
    const { error } = await drain(client.stream('count', 0, { overflow: 'drop-newest' }));
    assert.equal(error.code, 'DAT_QUEUE_FULL');
  },

  async 'a retry goes to another server, however loaded that is'(rig) {
    const [stuck, slow] = [heldCalls(), heldCalls()];
    const busy = await rig.serve({ work: echo, hold: slow.hold });
    const pool = await rig.pool([busy]);
    const load = range(5).map(() => pool.call('hold'));
    await pool.add(await rig.serve({ work: stuck.hold }));
    const results = await collect(pool.map('work', [7], { timeout: 500, retries: 1 }));
    assert.deepEqual([results, stuck.calls.length], [[7], 1]);
    for (const { resolve } of [...stuck.calls, ...slow.calls]) resolve();
    await Promise.all(load);
  },

  async "an item's timeout does not run while it waits in the pool"(rig) {
    const server = await rig.serve({ echo });
    const pool = await rig.pool([]);
    const results = collect(pool.map('echo', [1], { timeout: 500, retries: 0 }));
    await assert.rejects(pool.call('echo', 0, { timeout: 600 }));
    await pool.add(server);
    assert.deepEqual(await results, [1]);
  },

  async 'a pool starts without a server that does not answer, and removes one by any name'(rig) {
    const silent = rig.own(await listen({ adapter: rig.adapter }));
    const server = await rig.serve({ echo });
    const pool = await rig.pool([silent, server]);
    assert.equal(await pool.call('echo', 1), 1);
    await pool.remove(server);
    assert.equal(pool.isConnected, false);
  },

  async 'a hot input loses no item while its call waits for a connection'(rig) {
    const server = await rig.serve({ collect });
    const pool = await rig.pool([]);
    const [full$, empty$, failing$] = range(3).map(() => new Subject());
    const calls = [full$, empty$, failing$].map((input$) => pool.call('collect', input$));
    for (const item of range(10)) full$.next(item);
    full$.complete();
    empty$.complete();
    failing$.error(new Error('early'));
    await assert.rejects(calls.pop(), { message: 'early' });
    await pool.add(server);
    assert.deepEqual(await Promise.all(calls), [range(10), []]);
  },

  async 'many results with many handles wait for a client that is slow to read'(rig) {
    const handles = range(500).map(() => expose(new ArrayBuffer(0)));
    const limits = { maxBufferedAmount: 200_000 };
    const { client } = await rig.open({ all: () => handles }, limits, { window: 4096 });
    const results = await Promise.all(range(20).map(() => client.call('all')));
    assert.deepEqual(
      results.map(({ length }) => length),
      range(20).fill(500),
    );
  },

  async 'a new handle for each call does not run into the limit'(rig) {
    const memory = new Uint8Array(8);
    const { client } = await rig.open({ fresh: () => expose(memory) });
    for (let i = 0; i < 20_000; i++) assert.equal((await client.call('fresh')).byteLength, 8);
  },

  async 'an abort fails a reader whose items have all arrived'(rig) {
    const server = await rig.serve({ echo, count: (length) => range$(0, length) });
    const pool = await rig.pool([server]);
    for (const open of [
      (options) => pool.stream('count', 10, options),
      (options) => pool.map('echo', range(10), options),
    ]) {
      const controller = new AbortController();
      const iterator = open({ signal: controller.signal });
      assert.deepEqual(await takeFrom(iterator, 1), [0]);
      await settle(pool);
      controller.abort();
      await assert.rejects(iterator.next(), ABORTED);
    }
    const controller = new AbortController();
    const items$ = pool.stream$('count', 10, { signal: controller.signal });
    await assert.rejects(lastValueFrom(items$.pipe(tap(() => controller.abort()))), ABORTED);
  },

  async "a source's error reaches the reader as it was thrown"(rig) {
    const pool = await rig.pool([await rig.serve({ echo })]);
    function* failing() {
      yield 1;
      throw 'text';
    }
    assert.deepEqual(await drain(pool.map('echo', failing())), { items: [1], error: 'text' });
  },
};

test.serial('an unknown option is refused by the call that was given it', async (t) => {
  const refused = (call, choice) => ({
    ...BAD,
    message: new RegExp(`^An option of ${call} must be one of .*'${choice}'`),
  });
  await t.throwsAsync(serve({ echo }, { concurency: 1 }), refused('serve', 'concurrency'));
  await t.throwsAsync(connect({ port: 1, timeot: 1 }), refused('connect', 'timeout'));
  for (const options of [{ timeot: 1 }, { host: '127.0.0.1' }, { port: 1 }]) {
    await t.throwsAsync(connectPool([], options), refused('connectPool', 'timeout'));
  }
});

test.serial('a pool refuses an empty host, which it could never reach', async (t) => {
  const pool = await connectPool([]);
  t.teardown(() => pool.close());
  await t.throwsAsync(pool.add({ host: '', port: 1 }), BAD);
});

for (const link of ['shm', 'tcp']) {
  for (const [title, check] of Object.entries(checks)) {
    test.serial(`${link}: ${title}`, (t) => t.notThrowsAsync(Rig.run(link, check)));
  }
}
