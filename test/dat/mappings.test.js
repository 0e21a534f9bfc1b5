import { readFileSync } from 'node:fs';
import test from 'ava';
import { runProgram } from './helpers.js';

const limit = Number(readFileSync('/proc/sys/vm/max_map_count', 'utf8'));
const TITLE = 'too many regions are refused before V8 runs out of mappings';

// Some distributions allow so many that reaching the limit would take minutes.
const isReachable = limit < 100_000;

test(isReachable ? TITLE : 'many regions can be allocated', async (t) => {
  const { status, stdout, stderr } = await runProgram('many-regions', ['100000']);
  t.is(status, 0, stderr);
  t.regex(stdout, /^1000000 1$/m);
  t.is(/^DAT_INSUFFICIENT_RESOURCES .*vm\.max_map_count allows \d+/.test(stdout), isReachable);
});
