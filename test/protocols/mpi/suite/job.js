/**
 * A job's life among the application's other code: its adapter, disposal, async context and limits.
 */
import { AsyncLocalStorage } from 'node:async_hooks';
import { setImmediate } from 'node:timers/promises';
import test from 'ava';
import { DatError } from 'udapl';
import { ConnectionRequest } from '../../../../dist/dat/connection/connection-request.js';
import { ProtectionZone } from '../../../../dist/dat/memory/protection-zone.js';
import { start, succeeds } from '../../../cli/programs.js';
import { failureOf, range, until } from '../../../helpers.js';
import { fullMatrix } from '../../../matrix.js';
import { fill, isIntact, numbers, outcomeOf, resizable } from '../hostile.js';
import { adapterOf, jobFor, LINKS, onEach } from '../jobs.js';
import { leavesNoProcess, programPath } from '../outcomes.js';

const run = (t, size, name, ...args) =>
  start(t, 'cli/main.js', ['run', '-n', size, '--grace', 60_000, programPath(name), ...args]);
const dispose = (resource) => resource[Symbol.asyncDispose]();

test.serial(
  "a job on the application's adapter ends by itself, and leaves it as it was",
  async (t) => {
    const line = '{"wasKeptAlive":true,"wasLeftOpen":true}\n';
    t.is(await succeeds(t, run(t, 2, 'own-adapter')), line.repeat(2));
  },
);

test.serial(
  "a window that outlasts finalize leaves the application's adapter as it closes",
  async (t) => {
    const [world] = await jobFor(t, 1, { ownsAdapter: false });
    const window = await world.createWindow(Int32Array, 1);
    await window.put(7, { to: 0 });
    await world.finalize();
    t.is(window.data[0], 7);
    await window.close();
    t.notThrows(() => adapterOf(world).close({ graceful: true }));
  },
);

test.serial('a rank that closes its adapter too early fails the job', async (t) => {
  const worlds = await jobFor(t, 2, { ownsAdapter: false });
  const waits = worlds.map((world) => world.receive());
  adapterOf(worlds[1]).close();
  const failure = { name: 'RankFailedError', message: /rank 1 closed its adapter/ };
  await Promise.all(waits.map((wait) => t.throwsAsync(wait, failure)));
});

test.serial('an uncaught exception in one rank reaches the others, and the launcher', async (t) => {
  const { status, stdout, stderr } = await run(t, 3, 'fail', 'throw').ended;
  t.is(status, 1);
  t.regex(stderr, /^error: rank 2 /m);
  t.is(stdout.match(/^told of rank 2:/gm)?.length, 2, stdout);
  await leavesNoProcess(t, stdout);
});

test.serial('disposal closes a window and a communicator, and finalizes the world', async (t) => {
  await onEach(await jobFor(t, 2), async (world) => {
    const communicator = await world.split(0);
    const memory = new Int32Array(1);
    const window = await communicator.createWindow(memory);
    void window.put(7, { to: 1 - world.rank });
    await dispose(window);
    t.is(memory[0], 7);
    t.throws(() => window.data, { message: /window has been closed/ });
    await dispose(communicator);
    await t.throwsAsync(communicator.barrier(), { message: /communicator has been closed/ });
    await dispose(world);
    t.false(adapterOf(world).isOpen);
    await onEach([window, communicator, world], dispose);
  });
});

test.serial('disposal does not throw an earlier failure of the job again', async (t) => {
  const worlds = await jobFor(t, 2);
  const [window] = await onEach(worlds, (world) => world.createWindow(Int32Array, 1));
  await Promise.all([failureOf(worlds[0].barrier()), failureOf(worlds[1].allReduce(1, 'sum'))]);
  await t.notThrowsAsync(onEach([window, worlds[0]], dispose));
});

// It takes ten seconds.
if (fullMatrix) {
  test('disposal gives up on ranks that do not close, and the close goes on', async (t) => {
    const worlds = await jobFor(t, 2);
    const windows = await onEach(worlds, (world) => world.createWindow(Int32Array, 1));
    const errors = await onEach([windows[0], worlds[0]], (each) => failureOf(dispose(each)));
    for (const { code } of errors) t.is(code, 'DAT_TIMEOUT_EXPIRED');
    await onEach([windows[1], worlds[1]], dispose);
    await onEach(errors, ({ completion }) => completion);
  });
}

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
    t.deepEqual([windows[0].data[0], requests], [7, 16]);
    await onEach(windows, (window) => window.close());
  });
}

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
    // Awaiting `a.finalize()` would handle its rejection, so the failure is observed by another call.
    await until(() => t.throws(() => a.progress()).name === 'RankFailedError');
    await setImmediate();
  },
);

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
