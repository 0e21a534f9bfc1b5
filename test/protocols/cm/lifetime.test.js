/** What keeps a process alive, and what ends it. */
import test from 'ava';
import { runProgram } from '../../dat/helpers.js';
import { fullMatrix } from '../../matrix.js';

const run = (...names) =>
  runProgram('../../protocols/cm/programs/lifetime', names, { env: { UDAPL_ADAPTER: 'soft' } });

/** Programs that end by themselves: the name, the title and the lines that it prints. */
const ENDING = [
  ['closedMidway', 'an attempt that a close ends is no unhandled rejection', []],
  ['lostRequests', 'a request that has gone does not end a server that does not look', []],
  [
    'refusedWithEvents',
    'a failure that goes to a subscriber is no unhandled rejection',
    ['rejected'],
  ],
  ['fakeTimers', 'deadlines hold under fake timers, and afterwards', ['done']],
  ['connected', 'connected ids, and unreferenced listeners, let the process end', []],
  [
    'throwingHandler',
    'a handler that throws costs no other event',
    ['address-resolved', 'route-resolved'],
  ],
];

if (fullMatrix) {
  for (const [name, title, lines] of ENDING) {
    const expected = { status: 0, stdout: lines.join('\n'), stderr: '' };
    test(title, async (t) => t.deepEqual(await run(name), expected));
  }

  test('a mistake that nobody would hear of is an unhandled rejection', async (t) => {
    const { status, stderr } = await run('mistakeUnheard');
    t.is(status, 1);
    t.regex(stderr, /privateData has 9999 bytes/);
  });
} else {
  test('the programs that end by themselves do so, one after another in a process', async (t) => {
    const { status, stdout, stderr } = await run(...ENDING.map(([name]) => name));
    const lines = ENDING.flatMap(([, , printed]) => printed);
    t.deepEqual([status, stdout.split('\n').sort(), stderr], [0, lines.sort(), '']);
  });
}

test('a listener keeps the process alive, also after unref and ref', async (t) => {
  t.deepEqual(await run('listening'), { status: 0, stdout: 'still here', stderr: '' });
});

test('a failure that nobody would hear of is an unhandled rejection', async (t) => {
  const { status, stderr } = await run('refusedUnheard');
  t.is(status, 1);
  t.regex(stderr, /nobody is listening/);
});
