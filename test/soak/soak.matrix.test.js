import { execFile } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import test from 'ava';
import { checkBytes } from './bytes.js';
import { omissionsOf } from './totals.js';
import { growthOf } from './usage.js';

const cwd = fileURLToPath(new URL('../..', import.meta.url));

test('a short soak has every kind of traffic and of fault, and ends no larger', async (t) => {
  const { scripts } = JSON.parse(readFileSync(`${cwd}/package.json`));
  const args = [...scripts.soak.split('&& node ')[1].split(' '), '--duration', '2'];
  const options = { cwd, timeout: 170_000, env: { ...process.env, UDAPL_LINKS: 'shm,tcp' } };
  const { stdout, stderr } = await promisify(execFile)(process.execPath, args, options);
  t.is(stderr, '');
  t.regex(stdout, /Nothing has grown/);
  for (const kind of ['endpoints', 'channels', 'datagrams', 'rpc', 'mpi', 'peer killed']) {
    t.regex(stdout, new RegExp(`${kind} .*│ [1-9][\\d,]* +│$`, 'm'));
  }
});

test('a leak is named, and the ups and downs of the warm-up are none', (t) => {
  const warmUp = [
    { descriptors: 30, heap: 9e6, malloc: 9e6 },
    { descriptors: 30, heap: 5e6, malloc: 5e6 },
  ];
  t.deepEqual(growthOf({ descriptors: 31, heap: 12e6, malloc: 10e6 }, warmUp), [
    'A leak: descriptors grew from 30 to 31',
    'A leak: heap grew from 9000000 to 12000000',
  ]);
});

test('an operation or a fault that never happened is named', (t) => {
  const traffic = { rpc: { bytes: { calls: 1, errors: 0 } } };
  t.deepEqual(omissionsOf(traffic, { killed: 2, stopped: 0 }), [
    'Never happened: rpc, errors',
    'Never happened: stopped',
  ]);
});

test('bytes that are changed, missing or extra are caught', (t) => {
  for (const actual of ['abd', 'ab', 'abcd']) {
    t.throws(() => checkBytes(Buffer.from(actual), Buffer.from('abc')), { message: /Sent 3/ });
  }
});
