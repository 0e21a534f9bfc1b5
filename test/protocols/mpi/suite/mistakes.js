/** What a user is told of the usual mistakes. */
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { text } from 'node:stream/consumers';
import { setImmediate } from 'node:timers/promises';
import test from 'ava';
import { strided } from 'udapl/mpi';
import { PmiServer } from '../../../../dist/cli/run/pmi-server.js';
import { range, until } from '../../../helpers.js';
import { connectPairs, jobFor, onEach } from '../jobs.js';
import { programPath } from '../outcomes.js';

/** Runs one rank under a launcher that, like Hydra, does not offer to announce failures. */
async function runUnderPlainPmi(how) {
  const child = spawn(process.execPath, [programPath('killed-at-once'), how], {
    env: { ...process.env, UDAPL_ADAPTER: 'soft', PMI_FD: '3', PMI_RANK: '0', PMI_SIZE: '1' },
    stdio: ['ignore', 'pipe', 'pipe', 'pipe'],
  });
  const socket = child.stdio[3];
  const write = socket.write.bind(socket);
  socket.write = (line, ...rest) => write(line.replace(' udapl=1', ''), ...rest);
  new PmiServer(1, () => undefined).serve(0, socket);
  return Promise.all([text(child.stdout), text(child.stderr), once(child, 'exit')]);
}

test.serial('an uncaught exception is printed once, before the launcher can kill', async (t) => {
  const [killed, spared] = await onEach(['kill', 'spare'], runUnderPlainPmi);
  for (const [stdout, stderr] of [killed, spared]) {
    t.is(stdout, 'exit handler\n');
    t.is(stderr.match(/^ +at compute /gm)?.length, 1, stderr);
  }
  t.deepEqual(spared[2], [1, null]);
});

test.serial('a message that does not fit names the call, its sender and its tag', async (t) => {
  const worlds = await jobFor(t, 2);
  const [b, a] = await onEach(worlds, (world) => world.split(0, { key: -world.rank }));
  await a.send(new Int32Array(8), { to: 1, tag: 7 });
  const array = new Int32Array(4);
  for (const into of [array, strided(array, { shape: [2], strides: [2] })]) {
    await t.throwsAsync(b.receive({ into }), {
      code: 'DAT_LENGTH_ERROR',
      message: /^receive from rank 0 with tag 7: into has room for \d elements, not 8$/,
    });
    await t.throwsAsync(b.sendReceive(0, { to: null, into }), {
      message: /^sendReceive from rank 0 with tag 7: into/,
    });
  }
  await a.gather(array, { root: 1 });
  await t.throwsAsync(b.gather(array, { root: 1, into: new Int32Array(4) }), {
    message: 'gather as collective 1: into has room for 4 elements, not 8',
  });
});

test.serial('a receive from a rank that has finalized says what came instead', async (t) => {
  const [a, b] = await jobFor(t, 2);
  for (const tag of range(6)) await a.send(0, { to: 1, tag });
  void a.finalize();
  await t.throwsAsync(b.receive({ from: 0, tag: 9 }), {
    message: /for: receive from rank 0 with tag 9\. Unreceived: tag 0 from rank 0, .* and 2 more$/,
  });
});

test.serial('a promise in place of a value asks whether an await is missing', async (t) => {
  const [world] = await jobFor(t, 1);
  const window = await world.createWindow(Int32Array, 1);
  const promise = Promise.resolve(1);
  for (const call of [
    () => world.send(promise, { to: 0 }),
    () => world.send({ inside: [promise] }, { to: 0 }),
    () => world.send(1, { to: promise }),
    () => world.receive({ into: promise }),
    () => world.gather(promise),
    () => world.scatter(promise),
    () => world.allReduce(promise, 'sum'),
    () => world.allReduce(promise, 'min-location'),
    () => world.split(promise),
    () => window.put(promise, { to: 0 }),
  ]) {
    const expected = { code: 'DAT_INVALID_PARAMETER', message: /; is an await missing\?$/ };
    await t.throwsAsync(call, expected, String(call));
  }
  t.notRegex((await t.throwsAsync(world.gather(Symbol()))).message, /await/);
  await window.close();
});

test.serial('a rank that waits for the same things for a minute says so, once', async (t) => {
  const warnings = [];
  const listener = ({ code, message }) => code === 'UDAPL_MPI_WAITING' && warnings.push(message);
  process.on('warning', listener);
  t.teardown(() => process.off('warning', listener));
  const worlds = await jobFor(t, 2);
  await connectPairs(worlds);
  const [a, b] = worlds;
  const [grid] = await onEach(worlds, (world) => world.createGrid({ dimensions: 1 }));
  const passSeconds = async (count) => {
    for (const { job } of worlds) {
      for (let i = 0; i < count && !job.waitCheck.isCancelled; i++) job.waitCheck.action();
    }
    await setImmediate();
  };
  const calls = [a.gather(1), b.broadcast(), grid.exchange([1, 2])];
  await passSeconds(40);
  calls.push(a.send(1, { to: 1, tag: 1, synchronous: true }), b.receive({ tag: 2 }));
  const ended = Promise.allSettled(calls);
  t.teardown(() => (worlds.forEach(({ job }) => job.fail(0, 'hung')), ended));
  await until(() => b.tryProbe({ tag: 1 }));
  await passSeconds(40);
  t.deepEqual(warnings, []);
  await passSeconds(200);
  t.deepEqual(warnings, [
    'Rank 0 has waited 60 s for gather as collective 2 from rank 1, exchange from rank 1, ' +
      'send to rank 1 with tag 1',
    'Rank 1 has waited 60 s for receive from any rank with tag 2, broadcast as collective 2 ' +
      'from rank 0. Unreceived: tag 1 from rank 0, exchange from rank 0',
  ]);
});
