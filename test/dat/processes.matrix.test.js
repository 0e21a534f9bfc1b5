/** Cases that each need a child process with several workers, much memory or a lower limit. */
import { execFileSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { fileURLToPath } from 'node:url';
import test from 'ava';
import { runProgram } from './helpers.js';

test('a worker terminated in mid-traffic costs the process nothing', async (t) => {
  const { status, stdout, stderr } = await runProgram('worker');
  t.deepEqual({ status, stderr }, { status: 0, stderr: '' });
  t.deepEqual(JSON.parse(stdout), { reasons: ['broken'], leaked: 0 });
});

for (const [cause, link] of Object.entries({ forbidden: 'tcp', scarce: 'shm' })) {
  test(`a worker that cannot note what it holds still works, and is released: ${cause}`, async (t) => {
    const result = await runProgram('worker-without-page-list', [cause]);
    t.like(result, { status: 0, stdout: link });
    t.regex(result.stderr, link === 'tcp' ? /UDAPL_SLOW_PATH.*memfd_create/ : /^$/);
  });
}

test("a worker's memory is freed by the next worker, with no help from their parent", async (t) => {
  const { stdout, stderr } = await runProgram('worker-pool');
  t.deepEqual(JSON.parse(stdout), { arenas: 1, leaked: 0 }, stderr);
});

test('a message from a dead worker is not pulled from its freed heap', async (t) => {
  const { stdout, stderr } = await runProgram('dead-sender');
  t.deepEqual(JSON.parse(stdout), { alive: 'success', dead: 'flushed' }, stderr);
});

test('a process ends well with native memory that was allocated, and registered again', async (t) => {
  t.deepEqual(await runProgram('native-memory'), { status: 0, stdout: '4096', stderr: '' });
});

test('closed regions give back their page tables and mappings too', async (t) => {
  const { status, stdout, stderr } = await runProgram('page-tables');
  t.is(status, 0, stderr);
  // If none were freed, these would be at least 2048 and 1024.
  const { kibibytes, mappings } = JSON.parse(stdout);
  t.true(kibibytes < 1024 && mappings < 256, stdout);
});

test('a notification object that can get no descriptor says so', (t) => {
  const program = fileURLToPath(new URL('programs/no-descriptors.js', import.meta.url));
  const limited = ['-c', 'ulimit -n 256 && exec "$@"', 'sh', process.execPath, program];
  t.is(execFileSync('sh', limited, { encoding: 'utf8' }), 'DAT_INSUFFICIENT_RESOURCES EMFILE');
});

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
