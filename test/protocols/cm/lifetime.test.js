import test from 'ava';
import { runProgram } from '../../dat/helpers.js';

const run = (name) =>
  runProgram('../../protocols/cm/programs/lifetime', [name], { env: { UDAPL_ADAPTER: 'soft' } });

for (const [name, title, stdout] of [
  ['connected', 'connected ids, and unreferenced listeners, let the process end', ''],
  ['listening', 'a listener keeps the process alive, also after unref and ref', 'still here'],
  ['closedMidway', 'an attempt that a close ends is no unhandled rejection', ''],
  ['lostRequests', 'a request that has gone does not end a server that does not look', ''],
  ['fakeTimers', 'deadlines hold under fake timers, and afterwards', 'done'],
  [
    'refusedWithEvents',
    'a failure that goes to a subscriber is no unhandled rejection',
    'rejected',
  ],
  [
    'throwingHandler',
    'a handler that throws costs no other event',
    'address-resolved\nroute-resolved',
  ],
]) {
  test(title, async (t) => t.deepEqual(await run(name), { status: 0, stdout, stderr: '' }));
}

test('a failure that nobody would hear of is an unhandled rejection', async (t) => {
  const { status, stderr } = await run('refusedUnheard');
  t.is(status, 1);
  t.regex(stderr, /nobody is listening/);
});

test('a mistake that nobody would hear of is an unhandled rejection', async (t) => {
  const { status, stderr } = await run('mistakeUnheard');
  t.is(status, 1);
  t.regex(stderr, /privateData has 9999 bytes/);
});
