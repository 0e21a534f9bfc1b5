/** udapl/mpi under Slurm, Open MPI and plain variables, on the two nodes that with-slurm makes. */
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { text } from 'node:stream/consumers';
import test from 'ava';
import { EXAMPLES, programPath } from '../protocols/mpi/outcomes.js';
import { root, rootTestWith } from './lab.js';
import { exampleCommand } from './mpi-examples.js';

const inCluster = rootTestWith('slurm-wlm', 'munge', 'libpmix-dev', 'openmpi-bin', 'mpich');

const folder = mkdtempSync(join(tmpdir(), 'udapl-launchers-'));
let cluster;

test.after.always(async () => {
  (await cluster)?.shell.stdin.end();
  rmSync(folder, { recursive: true });
});

/** The cluster lasts until its input closes, so it ends with this process. */
async function startCluster() {
  const script = 'echo $SLURM_CONF $ON_NODE; exec cat';
  const shell = spawn('test/lab/with-slurm', ['sh', '-c', script], {
    cwd: root,
    stdio: ['pipe', 'pipe', 'inherit'],
  });
  for await (const line of createInterface(shell.stdout)) {
    const [SLURM_CONF, ON_NODE] = line.split(' ');
    return { shell, variables: { SLURM_CONF, ON_NODE } };
  }
  throw new Error('with-slurm has failed');
}

/** A command that hangs fails its own test, with its output, and not the whole file. */
const HANG_SECONDS = 120;
/** The status of `timeout` when it has ended its command. */
const TIMED_OUT = 124;

/** Runs a shell command on node01. */
async function onCluster(command) {
  const { shell, variables } = await (cluster ??= startCluster());
  const namespaces = ['--net', '--uts', '--mount', `--pid=/proc/${shell.pid}/ns/pid_for_children`];
  const limited = ['timeout', HANG_SECONDS, 'bash', '-c', command];
  const child = spawn('nsenter', ['-t', shell.pid, ...namespaces, `--wd=${root}`, ...limited], {
    stdio: ['ignore', 'pipe', 'pipe'],
    env: {
      ...process.env,
      ...variables,
      UDAPL_ADAPTER: 'soft',
      UDAPL_MPI_SECRET: 'known to both nodes',
    },
  });
  const [stdout, stderr, [status]] = await Promise.all([
    text(child.stdout),
    text(child.stderr),
    once(child, 'exit'),
  ]);
  if (status === TIMED_OUT) throw new Error(`${command} hung after:\n${stdout}${stderr}`);
  return { status, stdout, stderr };
}

async function succeeds(t, command) {
  const { status, stdout, stderr } = await onCluster(command);
  t.is(status, 0, stderr);
  return stdout;
}

const node = (...words) => [process.execPath, ...words].map((word) => `'${word}'`).join(' ');
const program = (name, ...args) => node(programPath(name), ...args);

/** Nothing else runs on the nodes, so any port is free. */
let lastPort = 10_000;

/** A rank on each node, with only variables. Rank 1 starts first. The status is the ranks' sum. */
function byVariables(command, before = '') {
  const rankOn = (host, rank) => `$ON_NODE ${host} "${before} RANK=${rank} ${command}"`;
  return (
    `export WORLD_SIZE=2 MASTER_ADDR=node01 MASTER_PORT=${(lastPort += 10)}; ` +
    `${rankOn('node02', 1)} & ${rankOn('node01', 0)}; first=$?; wait $!; exit $((first + $?))`
  );
}

// By default mpirun pauses for a second between the signals with which it ends a job. Two that start
// at once need a folder each.
const MPIRUN =
  'TMPDIR=$(mktemp -d -p /run) mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none ' +
  '--mca odls_base_sigkill_timeout 0';

/** Each starts one rank on each node. */
const LAUNCHERS = {
  'srun --mpi=pmi2': (command) => `srun -N 2 --mpi=pmi2 ${command}`,
  'srun --mpi=pmix': (command) => `srun -N 2 --mpi=pmix ${command}`,
  'plain srun': (command) => `srun -N 2 --mpi=none ${command}`,
  "Open MPI's mpirun": (command) =>
    `${MPIRUN} --mca plm_rsh_agent $ON_NODE --mca oob_tcp_if_include eth0 --host node01,node02 ${command}`,
  'variables alone': byVariables,
};

for (const [launcher, across] of Object.entries(LAUNCHERS)) {
  inCluster(`the examples pass across two nodes under ${launcher}`, async (t) => {
    const runs = Object.entries(EXAMPLES).map(async ([name, check]) => {
      check(t, await succeeds(t, across(node(...exampleCommand(name, folder)))), 2, 'soft');
    });
    await Promise.all(runs);
  });
}

inCluster('plain srun fails a job whose ranks all survive its failure', async (t) => {
  const { status, stdout } = await onCluster(
    `srun -n 3 --mpi=none ${program('fail', 'unhandled')}`,
  );
  t.deepEqual([status, stdout.match(/told of rank 2/g).length], [1, 3]);
});

/** On one node, where the ranks need no secret. */
const LOCAL_LAUNCHERS = {
  'srun --mpi=pmi2': 'srun -N 1 --mpi=pmi2',
  'srun --mpi=pmix': 'srun -N 1 --mpi=pmix',
  'plain srun': 'UDAPL_MPI_SECRET= srun -N 1 --mpi=none',
  "Open MPI's mpirun": MPIRUN,
  'mpiexec.hydra': 'mpiexec.hydra',
};

for (const [launcher, prefix] of Object.entries(LOCAL_LAUNCHERS)) {
  inCluster(`the code of an abort is the status of a job under ${launcher}`, async (t) => {
    const runs = [0, 7].map(async (code) => {
      const { status, stdout, stderr } = await onCluster(
        `${prefix} -n 3 ${program('abort', code)}`,
      );
      t.is(status, code, stderr);
      t.notRegex(stdout, /survived/);
    });
    await Promise.all(runs);
  });
}

// Rank 2 is alone on its node. Slurm may then drop its abort, and the others must find it dead.
for (const mpi of ['pmi2', 'pmix', 'none']) {
  inCluster(`a rank that is killed before any connects to it ends srun --mpi=${mpi}`, async (t) => {
    const { status, stderr } = await onCluster(
      `srun -N 2 -n 3 --mpi=${mpi} ${program('fail', 'unseen')}`,
    );
    t.not(status, 0);
    t.regex(
      stderr,
      mpi === 'none' ? /rank 2 was lost to rank 0/ : /Job step aborted|rank 2 could not be reached/,
    );
  });
}

// Without PMI_JOBID a rank does not know that it is under Slurm, and sends no abort when it is killed.
inCluster('ranks find one that was killed, although Slurm lets the step run on', async (t) => {
  const { status, stdout } = await onCluster(
    `srun -N 2 -n 3 --mpi=pmi2 env -u PMI_JOBID ${program('fail', 'unseen')}`,
  );
  t.not(status, 0);
  t.regex(stdout, /told of rank 2: .*could not be reached/);
});

inCluster('a rank that waits for others under PMIx can time out, exit or throw', async (t) => {
  const runs = [
    ['timeout', 3, /DAT_TIMEOUT_EXPIRED/],
    ['exit', 3, /rank 0 exited with status 3/],
    ['throw', 1, /rank 0 threw RangeError/],
  ].map(async ([how, expected, shown]) => {
    const { status, stdout, stderr } = await onCluster(
      `${MPIRUN} -n 2 ${program('gives-up', how)}`,
    );
    t.is(status, expected, stderr);
    t.regex(stdout + stderr, shown);
  });
  await Promise.all(runs);
});

inCluster('ranks that wait for a message fail when mpirun is killed', async (t) => {
  const log = join(folder, 'orphans');
  const awaitLog = (words) => `until grep -qs '${words}' ${log}; do sleep 0.05; done`;
  const job = `${MPIRUN} -n 2 sh -c "exec ${program('hello', 'signal')} >>${log} 2>&1"`;
  const steps = [awaitLog('ready'), 'kill -9 $!', awaitLog('RankFailedError:'), `cat ${log}`];
  t.regex(await succeeds(t, `${job} & ${steps.join('; ')}`), /lost its launcher/);
});

inCluster('a PMIx server that is missing is named', async (t) => {
  const { status, stderr } = await onCluster(`PMIX_RANK=1 ${program('hello')}`);
  t.is(status, 1);
  t.regex(stderr, /PMIX_RANK is set, but PMIx_Init failed/);
});

inCluster(
  'a batch script is rank 0 of 1, and so is the child of a rank that it starts',
  async (t) => {
    const output = join(folder, 'batch');
    const script = `${program('hello')}; srun --mpi=pmix ${program('hello', 'child')}; echo >${output}.done`;
    // `sbatch --wait` polls only every few seconds.
    const wait = `until [ -e ${output}.done ]; do sleep 0.05; done`;
    const printed = await succeeds(
      t,
      `sbatch -Q -n 2 -o ${output} --wrap "${script}" && ${wait}; cat ${output}`,
    );
    t.deepEqual(printed.match(/of \d/g).sort(), ['of 1', 'of 1', 'of 1', 'of 2', 'of 2']);
  },
);

inCluster('with no secret, ranks of two users refuse each other', async (t) => {
  const steps = [
    'export UDAPL_MPI_SECRET= WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29600',
    `RANK=0 ${program('hello')} & RANK=1 ${program('other-user')}`,
    `RANK=1 ${program('other-user', 'lie')}`,
    `RANK=1 ${program('hello')}`,
    'wait $!',
  ];
  t.regex(
    await succeeds(t, steps.join('; ')),
    /another user has it.*\n.*it belongs to another user/,
  );
});

const hydra = (command, ranks = 2) =>
  `mpiexec.hydra -launcher ssh -launcher-exec $ON_NODE -hosts node01,node02 -n ${ranks} ${command}`;

inCluster('nodes with one name are told apart, and avoid an address that both have', async (t) => {
  const renamed = `unshare --uts sh -c "hostname same && exec ${program('hosts')}"`;
  t.is(await succeeds(t, hydra(renamed, 3)), 'soft listens at 192.0.2.1 192.0.2.2 192.0.2.1\n');
});

inCluster('a job on one node listens on loopback, whatever its ranks are named', async (t) => {
  const renamed = `unshare --uts sh -c "hostname rank\\$PMI_RANK && exec ${program('hosts')}"`;
  const output = await succeeds(t, `UDAPL_MPI_ADDRESS=eth0 mpiexec.hydra -n 2 ${renamed}`);
  t.is(output, 'soft listens at 127.0.0.1 127.0.0.1\n');
});

inCluster('a variable chooses among the networks, and adapterOptions overrides it', async (t) => {
  const second = (n) =>
    `$ON_NODE node0${n} ip address add 198.51.100.${n}/24 dev eth0 label eth0:b`;
  const withVariable = (value, command) => `UDAPL_MPI_ADDRESS=${value} ${hydra(command)}`;
  const own = `sh -c "exec ${program('hosts')} 192.0.2.\\$((PMI_RANK + 1))"`;
  const commands = [
    second(1),
    second(2),
    withVariable('eth0:b', program('hosts')),
    withVariable('eth0:b', own),
  ];
  t.is(
    await succeeds(t, commands.join(' && ')),
    'soft listens at 198.51.100.1 198.51.100.2\nsoft listens at 192.0.2.1 192.0.2.2\n',
  );
});

for (const [title, command, cause] of [
  [
    'listen on a network that they do not share',
    byVariables(program('hosts'), 'UDAPL_MPI_ADDRESS=bridge0'),
    /could not start: .*cannot reach rank \d at 203\.0\.113\.1:.*set UDAPL_MPI_ADDRESS/,
  ],
  [
    'are given loopback on two nodes',
    byVariables(program('hosts', '127.0.0.1')),
    /spans hosts, but this rank was given the loopback address/,
  ],
  [
    'have no network but loopback',
    `mpiexec.hydra -n 2 unshare --net sh -c "ip link set lo up && exec ${program('hosts')}"`,
    /spans hosts, but the host of rank 0 has no route to the others/,
  ],
  [
    'have no secret',
    `UDAPL_MPI_SECRET= srun -N 2 --mpi=none ${program('hosts')}`,
    /meet at .node01., which is not loopback, so set UDAPL_MPI_SECRET/,
  ],
]) {
  inCluster(`init() fails when ranks ${title}`, async (t) => {
    const { status, stderr } = await onCluster(command);
    t.not(status, 0);
    t.regex(stderr, cause);
  });
}
