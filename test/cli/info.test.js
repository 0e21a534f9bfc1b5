import test from 'ava';
import { openAdapter } from 'udapl';
import { printable } from '../../dist/support/printable.js';
import { fails, start, succeeds } from './programs.js';

const udapl = (t, ...args) => start(t, 'cli/main.js', args);

test('info --json gives the attributes that the library reports', async (t) => {
  const { adapters } = JSON.parse(await succeeds(t, udapl(t, 'info', '--json')));
  const soft = openAdapter('soft');
  soft.close();
  t.deepEqual(adapters.find(({ name }) => name === 'soft').attributes, soft.attributes);
});

test('info prints ports and attributes as tables', async (t) => {
  const output = await succeeds(t, udapl(t, 'info'));
  t.regex(output, /soft +│ software +│ 1 +│ active/);
  t.regex(output, /maxQueueDepth +│ \d+/);
});

test('an unknown command fails', (t) => fails(t, udapl(t, 'inof'), /unknown command 'inof'/));

test('control characters are spelled out, and other text is kept', (t) => {
  t.is(printable('µs\x1b[2J\x9b\r\u202e'), 'µs\\u001b[2J\\u009b\\u000d\\u202e');
});
