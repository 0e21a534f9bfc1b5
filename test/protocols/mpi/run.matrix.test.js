/** `udapl run`, and jobs of real processes. */
import { execFile, spawn } from 'node:child_process';
import { once } from 'node:events';
import { text } from 'node:stream/consumers';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import test from 'ava';
import { connect } from 'udapl/channel';
import { prefixLines } from '../../../dist/cli/run/output.js';
import { Watchdog } from '../../../dist/cli/run/watchdog.js';
import { fails, start, succeeds } from '../../cli/programs.js';
import { leavesNoProcess, programPath } from './outcomes.js';

const CLI = fileURLToPath(new URL('../../../dist/cli/main.js', import.meta.url));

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

// The ranks die of the first, and handle the second by exiting.
for (const [signal, expected] of [
  ['SIGTERM', 143],
  ['SIGINT', 5],
]) {
  test.serial(`${signal} to the launcher ends the ranks, and none is blamed`, async (t) => {
    const job = run(t, ['-n', 2], 'hello', 'signal');
    await job.prints(/ready/);
    job.child.kill(signal);
    const { status, stderr } = await job.ended;
    t.is(status, expected);
    t.deepEqual(stderr.match(/^error: .*/gm), [`error: the job was ended by ${signal}`]);
  });
}

for (const [title, command] of [
  ['compute before init', [process.execPath, '-e', 'console.log(`pid ${process.pid}`); for (;;);']],
  [
    'ignore SIGTERM and have children',
    ['sh', '-c', 'trap "" TERM; sleep 600 & echo pid $! pid $$; wait'],
  ],
]) {
  test.serial(`SIGKILL to the launcher ends ranks that ${title}`, async (t) => {
    const job = start(t, 'cli/main.js', ['run', '-n', 2, '--grace', 100, '--exec', ...command]);
    await job.prints(/pid.*\npid.*\n/);
    job.child.kill('SIGKILL');
    await leavesNoProcess(t, (await job.ended).stdout);
  });
}

test.serial('a rank that was being started when the launcher died is ended too', async (t) => {
  const watchdog = new Watchdog(1, 0);
  const stdio = ['ignore', 'ignore', 'ignore', 'ignore', watchdog.marker];
  const rank = spawn('sleep', ['600'], { detached: true, stdio });
  t.teardown(() => rank.kill());
  watchdog.shell.stdin.end();
  t.deepEqual(await once(rank, 'exit'), [null, 'SIGTERM']);
});

const LINES = 5000;

for (const [title, flags, redirection] of [
  ['with --prefix', '--prefix', ''],
  ['into a socket', '', ''],
  ['into a pipe', '', '| cat'],
]) {
  test.serial(`ranks that exit at once lose no output ${title}`, async (t) => {
    const script = `"$0" "$1" run -n 2 ${flags} "$2" ${LINES} ${redirection}`;
    const args = ['-c', script, process.execPath, CLI, programPath('last-words')];
    const { stdout, stderr } = await promisify(execFile)('sh', args, { maxBuffer: Infinity });
    for (const output of [stdout, stderr]) {
      t.is(output.match(/^(\[\d\] )?line \d+ \.{60}$/gm)?.length, 2 * LINES);
      t.is(output.match(/by name$/gm)?.length, 2);
    }
  });
}

test.serial('a daemon that keeps the output open does not keep the launcher', async (t) => {
  const command = ['sh', '-c', "echo $(setsid sh -c 'echo $$; exec sleep 600 >&2' &)"];
  const output = await succeeds(t, start(t, 'cli/main.js', ['run', '-n', 1, '--exec', ...command]));
  t.true(process.kill(Number(/^[1-9]\d*/.exec(output)[0])));
});

test.serial('--node-option passes flags to Node', async (t) => {
  const flags = ['-n', 1, '--node-option=--expose-gc', '--node-option', '--stack-size=900'];
  t.is(
    await succeeds(t, run(t, flags, 'hello', 'flags')),
    'rank 0 of 1 []\nfunction --expose-gc --stack-size=900\n',
  );
  await fails(t, run(t, ['--node-option', 'gc'], 'hello'), /must be one flag/);
  await fails(t, run(t, ['--node-option=--expose-gc', '--exec'], 'hello'), /cannot be used with/);
});

for (const code of [0, 7]) {
  test.serial(`abort(${code}) ends every rank, and is the status of the job`, async (t) => {
    const { status, stdout, stderr } = await run(t, ['-n', 3, '--grace', 600_000], 'abort', code)
      .ended;
    t.deepEqual([status, stderr], [code, `${code ? 'error: ' : ''}rank 2 called abort(${code})\n`]);
    t.notRegex(stdout, /survived/);
  });
}

test.serial("init() in a rank's worker is refused, before and after the rank's own", async (t) => {
  const refusal = 'A rank is a process: call init() on its main thread, not in a worker\n';
  t.is(await succeeds(t, run(t, ['-n', 1], 'workers')), refusal.repeat(3));
});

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
