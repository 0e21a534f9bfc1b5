/** Living in someone else's program: its tracing, its async context, its unhandled errors. */
import assert from 'node:assert/strict';
import { AsyncLocalStorage } from 'node:async_hooks';
import { tracingChannel } from 'node:diagnostics_channel';
import { setImmediate as turn } from 'node:timers/promises';
import { defer, lastValueFrom, of, tap } from 'rxjs';
import { expose } from 'udapl/rpc';
import { failureOf, pattern, range, until } from '../../../helpers.js';
import { collect, heldCalls, settle, watched } from './rig.js';

const EVENTS = ['start', 'end', 'asyncStart', 'asyncEnd', 'error'];
const RESOLVED = ['start', 'end', 'asyncStart', 'asyncEnd'];
const REJECTED = ['start', 'end', 'error', 'asyncStart', 'asyncEnd'];

let hasWarned = false;

const fail = (message) => Promise.reject(new Error(message));

/** Returns a map from each message on a tracing channel to its events. */
function record(rig, name) {
  const traces = new Map();
  const note = (event) => (message) => traces.set(message, [...(traces.get(message) ?? []), event]);
  const handlers = Object.fromEntries(EVENTS.map((event) => [event, note(event)]));
  const channel = tracingChannel(name);
  channel.subscribe(handlers);
  rig.defer(() => channel.unsubscribe(handlers));
  return traces;
}

function storageOf(rig) {
  const storage = new AsyncLocalStorage();
  rig.defer(() => storage.disable());
  return storage;
}

export default {
  async 'calls, streams and attempts of a map show on the tracing channels'(rig) {
    const { items$, subscribers } = watched();
    const server = await rig.serve({ double: (number) => 2 * number, fail, watch: () => items$ });
    const pool = await rig.pool([server]);
    const sides = [record(rig, 'udapl:rpc:call'), record(rig, 'udapl:rpc:handler')];
    await pool.call('double', 1);
    await failureOf(pool.call('fail', 'why'));
    const stream = collect(pool.stream('watch', 'topic'));
    await collect(pool.map('double', [5]));
    for (const traces of sides) assert.deepEqual([...traces.values()][2], ['start', 'end']);
    subscribers[0].complete();
    await stream;
    await turn();
    for (const [side, traces] of sides.entries()) {
      assert.deepEqual(
        [...traces].map(([{ method, input, result, error }, events]) => [
          [method, input, result ?? error?.message],
          events,
        ]),
        [
          [['double', 1, 2], RESOLVED],
          [['fail', 'why', 'why'], REJECTED],
          [['watch', 'topic', undefined], RESOLVED],
          [['double', side === 0 ? undefined : 5, 10], RESOLVED],
        ],
      );
    }
    for (const { peer } of sides[1].keys()) assert.ok(peer.port > 0);
  },

  async 'a handler and its stream run within the stores that are bound to start'(rig) {
    const storage = storageOf(rig);
    const { start } = tracingChannel('udapl:rpc:handler');
    start.bindStore(storage, ({ input }) => input);
    rig.defer(() => start.unbindStore(storage));
    const methods = {
      store: () => turn().then(() => storage.getStore()),
      async *stores() {
        for (let i = 0; i < 3; i++) yield storage.getStore();
      },
    };
    const { client } = await rig.open(methods);
    assert.deepEqual(await Promise.all(range(3).map((i) => client.call('store', i))), range(3));
    assert.deepEqual(await collect(client.stream('stores', 7, { window: 1 })), [7, 7, 7]);
  },

  async 'subscribers and sources keep their own async context, and handlers get no other'(rig) {
    const storage = storageOf(rig);
    const seen = [];
    const note = (owner) => void seen.push([owner, storage.getStore()]);
    const as = (owner, action) => storage.run(owner, () => action(() => note(owner)));
    const service = {
      pair: () => of(1, 2),
      memory: () => expose(pattern(8)),
      collect,
      async handle() {
        note('server');
        await storage.run('an earlier handler', turn);
      },
    };
    const server = await as('server', () => rig.serve(service, { concurrency: 1 }));
    const pools = await as('pool', () => Promise.all([rig.pool([server]), rig.pool([server])]));
    const [pool] = pools;
    async function* source(f, length) {
      for (let i = 0; i < length; i++) yield f();
    }
    const observe = (items$, f) => lastValueFrom(items$.pipe(tap({ next: f, complete: f })));
    await Promise.all([
      ...pools.map((each) => as('caller', (f) => each.call('handle').then(f))),
      as('subscriber', (f) => observe(pool.stream$('pair', 0, { window: 1 }), f)),
      as('iterable', (f) => pool.call('collect', source(f, 70))),
      as('observable', (f) =>
        pool.call(
          'collect',
          defer(async () => f()),
        ),
      ),
      as('map', (f) => observe(pool.map$('handle', source(f, 3), { concurrency: 1 }), f)),
      as('reader', async (f) => (await pool.call('memory')).read({ onProgress: f })),
    ]);
    assert.equal(seen.length, 4 + 3 + 70 + 1 + 10 + 1);
    assert.deepEqual(
      seen.filter(([owner, store]) => owner !== store),
      [],
    );
  },

  /** An unhandled rejection or an uncaught exception fails the whole run. */
  async "a failure that nobody awaits is dropped, and a stream's is a warning"(rig) {
    const warnings = [];
    const onWarning = ({ message }) => warnings.push(message);
    process.on('warning', onWarning);
    rig.defer(() => process.off('warning', onWarning));
    const { calls, hold } = heldCalls();
    const handle = expose(pattern(8));
    const server = await rig.serve(
      { echo: () => 0, fail, hold, get: () => handle, listen: (items$) => void items$.subscribe() },
      { maxMessageSize: 1000 },
    );
    const pool = await rig.pool([server]);
    const remote = await pool.call('get');
    void pool.call('fail', 'dropped');
    void pool.call('absent');
    void pool.call('echo', pattern(2000));
    void pool.call('hold', 0, { timeout: 1 });
    void pool.call('listen', watched().items$);
    void [remote.read({ offset: 9 }), remote.write(pattern(1))];
    void pool.stream('fail', 'iterated').next();
    void pool.map('fail', ['mapped']).next();
    pool.map$('fail', ['mapped']).subscribe();
    pool.stream$('fail', 'subscribed').subscribe();
    await until(() => calls[0]?.signal.aborted);
    await handle.revoke();
    void remote.read();
    await settle(pool);
    // A warning is given only once in a process.
    hasWarned ||= warnings.some((message) => /subscribed/.test(message));
    assert.ok(hasWarned, warnings.join());

    for (const end of [() => server.close({ timeout: 0 }), () => pool.close()]) {
      void pool.call('hold');
      pool.stream$('hold').subscribe();
      pool.map$('hold', [1]).subscribe();
      await end();
      await until(() => !pool.isConnected);
    }
    for (let i = 0; i < 3; i++) await turn();
  },
};
