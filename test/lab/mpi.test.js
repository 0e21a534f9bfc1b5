/** udapl/mpi under MPICH's launcher: on this machine, and across both hosts of the lab. */
import { execFile } from 'node:child_process';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import test from 'ava';
import { EXAMPLES, leavesNoProcess, programPath } from '../protocols/mpi/outcomes.js';
import { labTestWith, root, sharedRun, testWith } from './lab.js';
import { exampleCommand } from './mpi-examples.js';

const folder = mkdtempSync(join(tmpdir(), 'udapl-mpi-'));
test.after.always(() => rmSync(folder, { recursive: true }));

function execute(program, ...args) {
  const options = { cwd: root, env: { ...process.env, UDAPL_ADAPTER: 'soft' }, timeout: 150_000 };
  return new Promise((resolve) => {
    const child = execFile(program, args, options, (error, stdout, stderr) => {
      resolve({ status: error?.killed ? 'timed out' : child.exitCode, stdout, stderr });
    });
  });
}

const hydra = (flags, ...args) =>
  execute('mpiexec.hydra', ...flags, '-n', '4', process.execPath, ...args);
const withHydra = testWith('mpich');

for (const [name, check] of Object.entries(EXAMPLES)) {
  withHydra(`${name} passes with 4 ranks under mpiexec.hydra`, async (t) => {
    const { status, stdout, stderr } = await hydra([], ...exampleCommand(name, folder));
    t.is(status, 0, stderr);
    check(t, stdout, 4, 'soft');
  });
}

for (const [how, shown] of [
  ['throw', /rank 2 threw RangeError/],
  ['exit', /rank 2 exited without calling finalize/],
  ['kill', /BAD TERMINATION/],
]) {
  withHydra(`mpiexec.hydra ends a job whose rank fails by ${how}`, async (t) => {
    const { status, stdout, stderr } = await hydra([], programPath('fail'), how);
    t.true(status > 0, `${status}`);
    t.regex(stdout + stderr, shown);
    await leavesNoProcess(t, stdout);
  });
}

testWith(
  'mpich',
  'libmpich-dev',
  'gcc',
)('udapl run starts a C program on MPICH', async (t) => {
  const program = join(folder, 'sum');
  t.like(await execute('mpicc.mpich', '-o', program, 'test/lab/mpi-sum.c'), { status: 0 });
  const ended = await execute(
    process.execPath,
    'dist/cli/main.js',
    'run',
    '-n',
    '3',
    '--exec',
    program,
  );
  t.like(ended, { status: 0, stdout: 'the ranks of 3 sum to 3\n' });
});

const across = (adapter, ranks, program) =>
  `UDAPL_ADAPTER=${adapter} mpiexec.hydra -launcher ssh -launcher-exec test/lab/mpi-shell ` +
  `-localhost 192.0.2.1 -hosts 192.0.2.1,192.0.2.2 -n ${ranks} node ${program}`;
const HOSTS = 'test/protocols/mpi/programs/hosts.js';
const JOBS = [
  ...Object.keys(EXAMPLES).map((name) => across('rxe0', 2, exampleCommand(name, '/tmp').join(' '))),
  across('rxe0', 2, 'test/protocols/mpi/programs/devices.js'),
  across('siw0', 2, 'test/protocols/mpi/programs/devices.js'),
  ...['rxe0', 'siw0'].map((adapter) =>
    across(adapter, 2, 'test/protocols/mpi/programs/overlap.js /run/lab 40000'),
  ),
  across('soft', 2, HOSTS),
];

/** Rank 0 is named by its address on the second cable, which the job must then use. */
const byVariables = (rank) =>
  `UDAPL_ADAPTER=soft RANK=${rank} WORLD_SIZE=2 MASTER_ADDR=198.51.100.1 MASTER_PORT=29500 ` +
  `UDAPL_MPI_SECRET=known-to-both-hosts node ${HOSTS}`;

const boot = sharedRun(
  `${JOBS.join(' && ')}; status=$?; touch /run/lab/done; ${byVariables(0)} && exit $status`,
  { peer: `test/lab/mpi-shell serve; ${byVariables(1)}` },
);

const inLab = labTestWith('mpich');

for (const [name, check] of Object.entries(EXAMPLES)) {
  inLab(`${name} passes across both hosts on rxe0`, async (t) => {
    check(t, (await boot()).output.replaceAll('\r', ''), 2, 'rxe0');
  });
}

inLab('long arrays and windows work across both hosts on rxe0 and siw0', async (t) => {
  const { status, output } = await boot();
  t.regex(output, /rxe0: 192.0.2.1 and 192.0.2.2 agree; atomics gave 0,1/);
  t.regex(output, /siw0: 198.51.100.1 and 198.51.100.2 agree; atomics gave 0,1/);
  t.is(status, 0, output);
});

inLab('a receive completes while its sender is blocked, on rxe0 and siw0', async (t) => {
  const { output } = await boot();
  t.deepEqual(output.match(/\w+(?=: every receive overlapped)/g), ['rxe0', 'siw0'], output);
});

inLab('a job on soft spans both hosts under mpiexec.hydra, and by variables alone', async (t) => {
  const { output } = await boot();
  t.deepEqual(
    output.match(/soft listens at [\d. ]+/g),
    ['soft listens at 192.0.2.1 192.0.2.2', 'soft listens at 198.51.100.1 198.51.100.2'],
    output,
  );
});
