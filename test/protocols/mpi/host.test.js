/** A job among other code and other processes: async context, fake timers, strangers and limits. */
import { AsyncLocalStorage } from 'node:async_hooks';
import { execFile } from 'node:child_process';
import { setImmediate } from 'node:timers/promises';
import { promisify } from 'node:util';
import test from 'ava';
import { DatError } from 'udapl';
import { ConnectionRequest } from '../../../dist/dat/connection/connection-request.js';
import { ProtectionZone } from '../../../dist/dat/memory/protection-zone.js';
import { start, succeeds } from '../../cli/programs.js';
import { range, until } from '../../helpers.js';
import { fill, isIntact, LINKS, numbers, outcomeOf, resizable } from './hostile.js';
import { jobFor, onEach } from './jobs.js';
import { programPath } from './outcomes.js';

const run = (t, link, size, name) =>
  start(t, 'cli/main.js', ['run', '-n', size, programPath(name)], { UDAPL_LINKS: link });

for (const link of LINKS) {
  test.serial(`${link}: an operator runs in the async context of its call`, async (t) => {
    const worlds = await jobFor(t, 3, { links: [link] });
    const storage = new AsyncLocalStorage();
    t.teardown(() => storage.disable());
    const calls = worlds.flatMap((world) =>
      ['allReduce', 'scan', 'reduce'].flatMap((name) =>
        [1, numbers(2), numbers(4000)].map((data) => {
          const store = {};
          const operator = (left) => (stores.add(storage.getStore() === store), left);
          return storage.run(store, () => world[name](data, operator, { timeout: 60_000 }));
        }),
      ),
    );
    const stores = new Set();
    await Promise.all(calls);
    t.deepEqual([...stores], [true]);
  });

  test.serial(`${link}: a rank that has no room for a connection is asked again`, async (t) => {
    const { accept } = ConnectionRequest.prototype;
    t.teardown(() => (ConnectionRequest.prototype.accept = accept));
    let requests = 0;
    ConnectionRequest.prototype.accept = function (...given) {
      if (++requests % 4 === 0) return accept.apply(this, given);
      this.reject();
      return Promise.reject(new DatError('DAT_INSUFFICIENT_RESOURCES', 'No room'));
    };
    const worlds = await jobFor(t, 2, { links: [link] });
    await worlds[1].send('through', { to: 0 });
    t.is((await worlds[0].receive()).data, 'through');
    const windows = await onEach(worlds, (world) => world.createWindow(Int32Array, 1));
    await windows[1].put(7, { to: 0 });
    t.deepEqual([windows[0].data[0], requests], [7, 8]);
    await onEach(windows, (window) => window.close());
  });

  test.serial(`${link}: a job runs under mock timers, and afterwards`, async (t) => {
    t.is(await succeeds(t, run(t, link, 2, 'mock-timers')), 'done\n');
  });

  test.serial(`${link}: timeouts hold against a stopped rank`, async (t) => {
    t.is(await succeeds(t, run(t, link, 2, 'stopped')), 'done\n');
  });
}

test.serial("strangers at a rank's ports neither end the job nor lock a rank out", async (t) => {
  t.is(await succeeds(t, run(t, 'tcp', 3, 'strangers')), 'done\n');
});

test.serial('a timeout that nobody handles fails the job, and not the process', async (t) => {
  const worlds = await jobFor(t, 2);
  t.is(await outcomeOf(worlds[1].receive({ timeout: 1 })), 'DAT_TIMEOUT_EXPIRED');
  await setImmediate();
  t.deepEqual(await onEach(worlds, (world) => world.allReduce(1, 'sum')), [2, 2]);

  void worlds[1].send(numbers(4000), { to: 0, timeout: 1 });
  await t.throwsAsync(worlds[0].receive({ tag: 1 }), {
    name: 'RankFailedError',
    message: /rank 1 did not handle .*The send timed out/,
  });
  void worlds[0].finalize();
});

test.serial(
  'a finalize that nobody awaits does not end the process when the job fails',
  async (t) => {
    const [a, b] = await jobFor(t, 2);
    void a.finalize();
    await t.throwsAsync(b.barrier(), { code: 'DAT_CONNECTION_EVENT_DISCONNECTED' });
    await until(() => a.job.failure !== undefined);
    await setImmediate();
  },
);

test.serial('a getter in the options of init cannot start a second job', async (t) => {
  t.is(await succeeds(t, run(t, 'shm', 2, 'init-twice')), 'DAT_INVALID_STATE 2\n'.repeat(2));
});

test.serial('arrays that cannot be registered are copied, with one warning', async (t) => {
  const warnings = [];
  const listener = ({ code, message }) => code === 'UDAPL_SLOW_PATH' && warnings.push(message);
  process.on('warning', listener);
  t.teardown(() => process.off('warning', listener));
  const [a, b] = await jobFor(t, 2, { links: ['tcp'] });
  const move = async (data) => {
    const [received] = await Promise.all([b.receive(), a.send(fill(data, 0), { to: 1 })]);
    t.true(isIntact(received.data, 10_000));
  };
  await move(new Float64Array(10_000));
  t.deepEqual(warnings, []);

  for (let i = 0; i < 3; i++) await move(new Float64Array(resizable(10_000)));
  // A device answers so once the limit on locked memory has been reached.
  const { prototype } = ProtectionZone;
  const { register } = prototype;
  const arrays = range(3).map(() => new Float64Array(10_000));
  t.teardown(() => (prototype.register = register));
  prototype.register = function (memory, options) {
    if (!arrays.includes(memory)) return register.call(this, memory, options);
    throw new DatError('DAT_INSUFFICIENT_RESOURCES', 'raise ulimit -l');
  };
  for (const array of arrays) await move(array);
  await setImmediate();
  t.is(warnings.length, 2);
  t.regex(warnings[0], /MPI messages are copied: A resizable/);
  t.regex(warnings[1], /MPI messages are copied: raise ulimit -l/);
});

test.serial('windows that do not fit in shared memory work, with one warning', async (t) => {
  const command = ['-c', 'ulimit -f 65536 && exec "$0" "$1"', process.execPath];
  const env = { ...process.env, UDAPL_ADAPTER: 'soft', UDAPL_LINKS: 'shm' };
  const program = programPath('large-windows');
  const { stdout, stderr } = await promisify(execFile)('sh', [...command, program], { env });
  t.is(stdout, '1\n2\n');
  t.is(stderr.match(/UDAPL_SLOW_PATH.*ulimit -f/g)?.length, 1, stderr);
});
