/** `udapl run`, and jobs of real processes. */
import { execFile, spawn } from 'node:child_process';
import { text } from 'node:stream/consumers';
import { promisify } from 'node:util';
import test from 'ava';
import { connect } from 'udapl/channel';
import { prefixLines } from '../../../dist/cli/run/output.js';
import { fails, start, succeeds } from '../../cli/programs.js';
import { leavesNoProcess, programPath } from './outcomes.js';

const run = (t, flags, name, ...args) =>
  start(t, 'cli/main.js', ['run', ...flags, programPath(name), ...args]);
const runOver = (t, link, size, name) =>
  start(t, 'cli/main.js', ['run', '-n', size, programPath(name)], { UDAPL_LINKS: link });
const alone = (t, args, env) => start(t, '../test/protocols/mpi/programs/hello.js', args, env);
const linesOf = (output) => output.trimEnd().split('\n').sort();

for (const [how, title, status, cause] of [
  ['throw', 'throws before a barrier', 1, /threw RangeError: the +\[31mmesh is torn/],
  ['kill', 'is killed during an allReduce', 137, /was killed by SIGKILL/],
  ['window', 'is killed while its window is in use', 137, /was killed by SIGKILL/],
  ['exit', 'exits without finalizing', 1, /exited without calling finalize/],
  ['early', 'exits before it has started', 1, /exited while other ranks were waiting/],
]) {
  test.serial(`when a rank ${title}, the others are told which, and the job fails`, async (t) => {
    const ended = await run(t, ['-n', 4, '--grace', 60_000], 'fail', how).ended;
    t.is(
      ended.stdout.match(/^told of rank 2: The job has failed: rank 2 /gm)?.length,
      3,
      ended.stdout,
    );
    const errors = ended.stderr.match(/^error: .*/gm);
    t.is(errors.length, 1);
    t.regex(errors[0], /^error: rank 2 /);
    // On a loaded machine a neighbour can notice a death before the launcher does.
    if (/rank 2 (was lost|could not be reached)/.test(errors[0])) t.is(ended.status, 1);
    else t.deepEqual([ended.status, cause.test(errors[0])], [status, true], errors[0]);
    await leavesNoProcess(t, ended.stdout);
  });
}

for (const how of ['spin', 'idle']) {
  test.serial(`ranks that ${how} after a failure are killed`, async (t) => {
    const { status, stdout, stderr } = await run(t, ['-n', 3, '--grace', 200], 'fail', how).ended;
    t.is(status, 1);
    t.regex(stderr, /^error: rank 2 threw RangeError/m);
    await leavesNoProcess(t, stdout);
  });
}

test.serial('32 ranks finish an allReduce, each connected to few of the others', async (t) => {
  const result = JSON.parse(await succeeds(t, run(t, ['-n', 32], 'all-reduce')));
  t.deepEqual(result, { size: 32, sum: 528 });
});

for (const size of [2, 3]) {
  test.serial(
    `tight loops of ${size} ranks get the right results, and let timers run`,
    async (t) => {
      const output = await succeeds(t, run(t, ['-n', size], 'exchanges'));
      t.is(output, 'pingPong\nbarrier\nallReduce\norderedAllReduce\nallGather\n');
    },
  );
}

test.serial(
  'collectives keep their order where the global Promise has been replaced',
  async (t) => {
    t.is(await succeeds(t, run(t, ['-n', 3], 'other-promise')), '[[0,1,2],0,3,[0,1,2]]\n');
  },
);

test.serial('--prefix keeps lines whole, and the script gets its own flags', async (t) => {
  const output = await succeeds(t, run(t, ['-n', 2, '--prefix'], 'hello', 'again', '-n', '$x y'));
  const of = (rank) => [
    `[${rank}] rank ${rank} of 2 ["-n","$x y"]`,
    `[${rank}] true DAT_INVALID_STATE`,
  ];
  t.deepEqual(linesOf(output), [...of(0), ...of(1)]);
});

test.serial(
  'with no launcher a script is rank 0 of 1, and so is the child of a rank',
  async (t) => {
    t.is(await succeeds(t, alone(t, [])), 'rank 0 of 1 []\n');
    const output = await succeeds(t, run(t, ['-n', 2, '--prefix'], 'hello', 'child'));
    t.true(linesOf(output).includes('[1] rank 0 of 1 []'), output);
  },
);

test.serial('signals reach every rank, and a stranger reaches none', async (t) => {
  const job = run(t, ['-n', 2, '--prefix'], 'hello', 'signal');
  const [, port] = await job.prints(/ready on port (\d+)/);
  for (const token of [undefined, 'a guess']) {
    await t.throwsAsync(connect({ adapter: 'soft', port: Number(port), token }), {
      message: /same token/,
    });
  }
  job.child.kill('SIGUSR2');
  t.is((await succeeds(t, job)).match(/signalled/g).length, 2);
});

for (const [signal, status] of [
  ['SIGTERM', 143],
  ['SIGKILL', null],
]) {
  test.serial(`${signal} to the launcher ends the ranks`, async (t) => {
    const job = run(t, ['-n', 2], 'hello', 'signal');
    await job.prints(/ready/);
    job.child.kill(signal);
    const ended = await job.ended;
    t.is(ended.status, status);
    t.regex(ended.stderr, status === null ? /lost its launcher/ : /was killed by SIGTERM/);
  });
}

test.serial('a status after finalize is passed on, and the other ranks finish', async (t) => {
  const { status, stdout, stderr } = await run(t, ['-n', 2, '--grace', 0], 'hello', 'status').ended;
  t.deepEqual([status, stderr], [42, 'error: rank 1 exited with status 42\n']);
  t.regex(stdout, /finished/);
});

for (const [limit, code] of [
  ['timeout', 'DAT_TIMEOUT_EXPIRED'],
  ['signal', 'DAT_ABORT'],
]) {
  test(`an init that its ${limit} ends fails the job`, async (t) => {
    // The launcher is the fourth stream, and never answers.
    const env = { ...process.env, PMI_FD: '3', PMI_RANK: '0', PMI_SIZE: '2' };
    const stdio = ['ignore', 'pipe', 'pipe', 'pipe'];
    const child = spawn(process.execPath, [programPath('impatient'), limit], { env, stdio });
    t.teardown(() => child.kill());
    const [stdout, stderr, launcher] = await Promise.all(child.stdio.slice(1).map(text));
    t.is(stdout, `${code} ${code}\n`);
    t.regex(stderr, /rank 0 gave up waiting for the other ranks/);
    t.regex(launcher, /^cmd=abort exitcode=1/m);
  });
}

test.serial('what cannot be run is named', async (t) => {
  await fails(t, run(t, [], 'absent'), /There is no script ".*absent.js"/);
  await fails(t, run(t, ['-n', 0], 'hello'), /whole number from 1 to 1024/);
  const { status, stderr } = await run(t, ['-n', 2, '--exec'], 'absent').ended;
  t.is(status, 127);
  t.regex(stderr, /^error: rank 0 could not be started .*ENOENT/);
});

test.serial('a launcher that does not speak PMI-1 is refused, not taken for none', async (t) => {
  for (const [env, cause] of [
    [{ PMIX_RANK: '0' }, /PMIX_RANK is set but PMI_FD is not/],
    [{ PMI_FD: '999', PMI_RANK: '0', PMI_SIZE: '2' }, /PMI_FD is not an open socket/],
    [{ PMI_FD: '1', PMI_RANK: '2', PMI_SIZE: '2' }, /PMI_RANK is not one of PMI_SIZE/],
  ]) {
    const { status, stderr } = await alone(t, [], env).ended;
    t.is(status, 1);
    t.regex(stderr, cause);
  }
});

test.serial('--prefix takes a line that comes a byte at a time', async (t) => {
  const stream = prefixLines('[0] ');
  const dot = Buffer.from('.');
  for (let i = 0; i < 200_000; i++) stream.write(dot);
  const output = Buffer.concat(await stream.end('\n').toArray());
  t.is(output.length, 200_005);
});

for (const link of ['shm', 'tcp']) {
  test.serial(`${link}: a job runs under mock timers, and afterwards`, async (t) => {
    t.is(await succeeds(t, runOver(t, link, 2, 'mock-timers')), 'done\n');
  });

  test.serial(`${link}: timeouts hold against a stopped rank`, async (t) => {
    t.is(await succeeds(t, runOver(t, link, 2, 'stopped')), 'done\n');
  });
}

test.serial("strangers at a rank's ports neither end the job nor lock a rank out", async (t) => {
  t.is(await succeeds(t, runOver(t, 'tcp', 3, 'strangers')), 'done\n');
});

test.serial('a getter in the options of init cannot start a second job', async (t) => {
  t.is(await succeeds(t, runOver(t, 'shm', 2, 'init-twice')), 'DAT_INVALID_STATE 2\n'.repeat(2));
});

test.serial('windows that do not fit in shared memory work, with one warning', async (t) => {
  const command = ['-c', 'ulimit -f 65536 && exec "$0" "$1"', process.execPath];
  const env = { ...process.env, UDAPL_ADAPTER: 'soft', UDAPL_LINKS: 'shm' };
  const program = programPath('large-windows');
  const { stdout, stderr } = await promisify(execFile)('sh', [...command, program], { env });
  t.is(stdout, '1\n2\n');
  t.is(stderr.match(/UDAPL_SLOW_PATH.*ulimit -f/g)?.length, 1, stderr);
});
