import test from 'ava';
import { start, succeeds } from '../cli/programs.js';

test('optimised code refuses a detached array, after it has seen resizable ones', async (t) => {
  const output = await succeeds(t, start(t, '../test/protocols/programs/hot-detached.js', []));
  const outcomes = Object.entries(JSON.parse(output));
  t.is(outcomes.length, 6);
  for (const [call, outcome] of outcomes) t.is(outcome, 'DAT_INVALID_PARAMETER', call);
});
