/** Locks, accumulates and mapped windows: in one process, and then between real ones. */
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import test from 'ava';
import { start } from '../../cli/programs.js';
import { quickOrFull } from '../../matrix.js';
import { programPath } from './outcomes.js';
import './suite/window-access.js';
import './suite/window-locks.js';
import { KINDS } from './window-kinds.js';

function run(t, size, scenario, name) {
  const FOLDER = mkdtempSync(join(tmpdir(), 'udapl-windows-'));
  t.teardown(() => rmSync(FOLDER, { recursive: true }));
  const options = [KINDS[name].window, KINDS[name].job].map((each) => JSON.stringify(each));
  const args = ['run', '-n', size, '--grace', 60_000, programPath('windows'), scenario, ...options];
  return start(t, 'cli/main.js', args, { FOLDER }).ended;
}

async function prints(t, ending, stdout) {
  const ended = await ending;
  t.like(ended, { status: 0, stdout }, ended.stderr);
}

for (const name of ['shared memory', 'a mapped window']) {
  test.serial(`${name}: no operation needs a target that computes`, (t) =>
    prints(t, run(t, 2, 'passive', name), '3 9\n'),
  );
}

test.serial('without atomics, a target that only calls progress() serves every operation', (t) =>
  prints(t, run(t, 2, 'progress', 'TCP without atomics'), '3 9\n'),
);

test.serial('over shared memory a put and an accumulate land while their origin computes', (t) =>
  prints(t, run(t, 2, 'busyOrigin', 'shared memory'), 'seen\n'),
);

for (const name of quickOrFull(['shared memory'], Object.keys(KINDS))) {
  test.serial(`${name}: three processes that contend lose no update`, (t) =>
    prints(t, run(t, 3, 'contend', name), '300 900\n'),
  );
}

test.serial('a mapped window outlives the rank that made it and held its lock', async (t) => {
  const { status, stdout, stderr } = await run(t, 2, 'crash', 'a mapped window');
  t.not(status, 0);
  t.is(stdout, 'RankFailedError 0 7 0\n', stderr);
});
