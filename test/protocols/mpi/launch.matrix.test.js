/** How a rank finds its launcher, and how ranks meet with variables alone. */
import { once } from 'node:events';
import { connect, createServer } from 'node:net';
import test from 'ava';
import { Directory } from '../../../dist/protocols/mpi/directory.js';
import { takeLaunch } from '../../../dist/protocols/mpi/launch/environment.js';
import { namedAddress } from '../../../dist/protocols/mpi/launch/hosts.js';
import { PmiLauncher } from '../../../dist/protocols/mpi/launch/pmi.js';
import { firstHost } from '../../../dist/protocols/mpi/launch/rendezvous/meeting.js';
import { MAX_CALLERS } from '../../../dist/protocols/mpi/launch/rendezvous/root.js';
import { start } from '../../cli/programs.js';
import { range, until } from '../../helpers.js';
import { join, launcherFor, onEach } from './jobs.js';

const SECRET = 'what no stranger knows';
const VARIABLES = { RANK: '1', WORLD_SIZE: '2', MASTER_ADDR: '127.0.0.1', MASTER_PORT: '29500' };
const BATCH = { SLURM_JOB_ID: '7', SLURM_PROCID: '0', SLURM_NTASKS: '4' };
const STEP = {
  ...BATCH,
  SLURM_PROCID: '3',
  SLURM_STEP_ID: '0',
  SLURM_STEP_NUM_TASKS: '4',
  SLURM_STEP_NUM_NODES: '2',
  SLURM_STEP_NODELIST: 'node[01-04,07]',
};

/** The launcher that these variables choose. It is not started, so it sends nothing. */
const launcherOf = (env) => takeLaunch({ ...env })?.({});

test('a process with no launcher, or with one rank, is a job by itself', (t) => {
  for (const env of [
    {},
    BATCH,
    { ...BATCH, WORLD_SIZE: '4', MASTER_ADDR: 'node01' },
    { ...STEP, SLURM_PROCID: '0', SLURM_STEP_NUM_TASKS: '1' },
    { RANK: '0', WORLD_SIZE: '1' },
    { RANK: 'captain' },
    { PMI_RANK: '0', PMI_SIZE: '1' },
    { PMI_FD: '999', PMI_RANK: '0', PMI_SIZE: '1' },
    { ...STEP, PMIX_RANK: '0', OMPI_COMM_WORLD_SIZE: '1' },
    { FLUX_TASK_RANK: '0', FLUX_JOB_SIZE: '1' },
    { PMIX_RANK: '0', OMPI_COMM_WORLD_SIZE: '1' },
  ]) {
    t.is(launcherOf(env), undefined, JSON.stringify(env));
  }
});

test('a launcher that cannot be used is named, not taken for none', (t) => {
  for (const [env, message] of [
    [{ PALS_RANKID: '0' }, /PALS_RANKID is set, but HPE's PALS/],
    [{ JSM_NAMESPACE_RANK: '0', JSM_NAMESPACE_SIZE: '2' }, /jsrun/],
    [{ FLUX_TASK_RANK: '1' }, /Flux/],
    [{ ...STEP, MV2_COMM_WORLD_RANK: '1' }, /MVAPICH/],
    [{ OMPI_COMM_WORLD_SIZE: '2' }, /OMPI_COMM_WORLD_SIZE is set, but Open MPI/],
    [{ PMI_PORT: 'host:1' }, /PMI over TCP/],
    [{ PMI_RANK: '1', PMI_SIZE: '2' }, /PMI_RANK is set, but PMI_FD is not/],
    [{ PMI_FD: '999', PMI_RANK: '0', PMI_SIZE: '2' }, /not an open socket.*start node directly/],
    [{ PMI_FD: '1', PMI_RANK: '2', PMI_SIZE: '2' }, /PMI_RANK is not one of PMI_SIZE/],
    [{ ...STEP, RANK: '0', WORLD_SIZE: '1' }, /WORLD_SIZE is 1, but Slurm/],
    [{ RANK: '0', WORLD_SIZE: '1', PALS_RANKID: '1' }, /PALS/],
    [{ RANK: '1' }, /WORLD_SIZE is not set/],
    [{ WORLD_SIZE: '2' }, /RANK is not set/],
    [{ RANK: '1', WORLD_SIZE: '2' }, /MASTER_ADDR is not set/],
    [{ ...VARIABLES, RANK: '2' }, /RANK must be an integer from 0 to 1/],
    [{ ...VARIABLES, MASTER_PORT: '0' }, /MASTER_PORT must be an integer from 1 to 65535/],
    [{ ...VARIABLES, UDAPL_MPI_SECRET: 'short' }, /at least 16 characters/],
    [{ SLURM_STEP_NUM_TASKS: '2' }, /SLURM_PROCID is not set/],
    [{ ...STEP, SLURM_STEP_NODELIST: 'node[01' }, /not a list of hosts/],
  ]) {
    t.throws(() => launcherOf(env), { code: 'DAT_INVALID_STATE', message });
  }
});

test('of nested launchers the inner one is chosen', (t) => {
  const pmix = { PMIX_RANK: '2' };
  t.like(launcherOf(STEP).meeting, { rank: 3, size: 4, host: 'node01' });
  t.is(launcherOf({ ...STEP, ...VARIABLES }).rank, 1);
  t.is(launcherOf({ PALS_RANKID: '5', ...VARIABLES }).rank, 1);
  t.is(launcherOf({ ...VARIABLES, ...pmix }).rank, 2);
  t.is(launcherOf({ ...STEP, ...pmix, ...VARIABLES, TORCHELASTIC_RUN_ID: 'none' }).rank, 1);
});

test('a launcher that has only started a shell does not hide the one inside it', (t) => {
  t.is(launcherOf({ PMIX_RANK: '0', OMPI_COMM_WORLD_SIZE: '1', ...VARIABLES }).size, 2);
  t.is(launcherOf({ PMI_FD: '999', PMI_RANK: '0', PMI_SIZE: '1', PMIX_RANK: '2' }).rank, 2);
  const inStep = (step) => ({ ...STEP, PMIX_RANK: '0', PMIX_NAMESPACE: `slurm.pmix.7.${step}` });
  t.deepEqual([launcherOf(inStep(0)).rank, launcherOf(inStep(1)).rank], [0, 3]);
});

test("a rank's child is a job by itself, unless it is given variables of its own", (t) => {
  for (const variables of [VARIABLES, STEP, { ...STEP, PMIX_RANK: '3', PALS_RANKID: '3' }]) {
    const env = { ...variables };
    t.not(takeLaunch(env), undefined);
    t.throws(() => takeLaunch(env), { message: /another copy of udapl/ });
    env.UDAPL_MPI_JOINED = env.UDAPL_MPI_JOINED.replace(process.pid, process.ppid);
    t.is(launcherOf(env), undefined);
    t.is(launcherOf({ ...env, ...VARIABLES, WORLD_SIZE: '9' }).size, 9);
  }
});

test("the first of Slurm's hosts is found", (t) => {
  const lists = ['a', 'a,b', 'node[01-04,07]', 'n[9,11].x,m[1-2]', 'r[2-3]n[05-06]', 'a-1,b[1,2]'];
  t.deepEqual(lists.map(firstHost), ['a', 'a', 'node01', 'n9.x', 'r2n05', 'a-1']);
});

test('UDAPL_MPI_ADDRESS names an interface, an address or a subnet of this host', (t) => {
  for (const text of ['lo', '127.0.0.1', '127.0.0.0/8']) t.is(namedAddress(text), '127.0.0.1');
  for (const text of ['absent0', '127.0.0.9', '127.9.0.0/16', '127.0.0.0/99']) {
    t.throws(() => namedAddress(text), {
      code: 'DAT_INVALID_ADDRESS',
      message: /UDAPL_MPI_ADDRESS/,
    });
  }
});

test.serial('512 ranks learn every address in a few round trips each', async (t) => {
  const size = 512;
  const launch = launcherFor(size);
  let requests = 0;
  const launchers = [];
  for (const rank of range(size)) {
    const place = await launch(rank);
    place.socket.on('data', () => requests++);
    launchers.push(new PmiLauncher(place, { lost: t.fail, rankFailed: t.fail }));
  }
  const directories = await onEach(launchers, async (launcher) => {
    const directory = new Directory(launcher);
    await launcher.start();
    await directory.meet();
    await directory.publish({ address: '127.0.0.1', port: 40_000 + launcher.rank });
    await launcher.finalize();
    return directory;
  });
  t.true(requests < 25 * size, `${requests}`);
  const ports = range(size).map((rank) => directories.at(-1).addressOf(rank).port - 40_000);
  t.deepEqual(ports, range(size));
});

async function listen(port, onSocket) {
  const server = createServer(onSocket).listen(port, '127.0.0.1');
  await once(server, 'listening');
  return server;
}

/** Finds eight free ports in a row, below those that the kernel hands to other tests. */
async function freePorts() {
  for (;;) {
    const first = 10_000 + 8 * Math.floor(Math.random() * 1000);
    const tries = await Promise.allSettled(range(8).map((index) => listen(first + index)));
    for (const { value } of tries) value?.close();
    if (tries.every(({ value }) => value !== undefined)) return first;
  }
}

const variablesOf = (rank, size, port, more) => ({
  RANK: `${rank}`,
  WORLD_SIZE: `${size}`,
  MASTER_ADDR: 'localhost',
  MASTER_PORT: `${port}`,
  ...more,
});

/** Starts a rank in this process. `launcher` shows how far it has come. */
function startRank(...args) {
  const rank = {};
  rank.world = join((events) => (rank.launcher = takeLaunch(variablesOf(...args))(events)));
  return rank;
}

const reaches = (rank, obstacle) => until(() => obstacle.test(rank.launcher.obstacle));

async function works(t, ranks) {
  const worlds = await Promise.all(ranks.map(({ world }) => world));
  const gathered = await onEach(worlds, (world) => world.allGather(world.rank));
  t.deepEqual(gathered, Array(ranks.length).fill(range(ranks.length)));
  await onEach(worlds, (world) => world.finalize());
}

test.serial('ranks meet when rank 0 starts last', async (t) => {
  const port = await freePorts();
  const others = [1, 2].map((rank) => startRank(rank, 3, port));
  await reaches(others[1], /rank 0 has not been found at .*ECONNREFUSED/);
  await works(t, [startRank(0, 3, port), ...others]);
});

test.serial('ranks meet beside a service that holds the port, and send it nothing', async (t) => {
  const port = await freePorts();
  let [calls, bytes] = [0, 0];
  const store = await listen(port, (socket) => {
    calls++;
    socket.on('data', ({ length }) => (bytes += length));
  });
  t.teardown(() => store.close());
  await works(t, [startRank(0, 2, port), startRank(1, 2, port)]);
  t.deepEqual([calls > 0, bytes], [true, 0]);
});

test.serial('rank 0 is found after whatever held its port has left', async (t) => {
  const port = await freePorts();
  const holder = await listen(port);
  const first = startRank(0, 2, port);
  await reaches(first, new RegExp(`rank 1 has not come to port ${port + 1}`));
  holder.close();
  await works(t, [first, startRank(1, 2, port)]);
});

for (const [title, size, more, refusal] of [
  ['secret', 2, { UDAPL_MPI_SECRET: SECRET }, /has another UDAPL_MPI_SECRET/],
  ['size', 3, {}, /its job has 2 ranks/],
]) {
  test.serial(`two jobs that differ only in their ${title} share a port`, async (t) => {
    const port = await freePorts();
    const first = startRank(0, 2, port);
    await reaches(first, /rank 1 has not come/);
    const others = range(size - 1).map((index) => startRank(index + 1, size, port, more));
    await reaches(others[0], refusal);
    await works(t, [startRank(0, size, port, more), ...others]);
    await works(t, [first, startRank(1, 2, port)]);
  });
}

test.serial('a second process with the same rank is refused, and the job goes on', async (t) => {
  const port = await freePorts();
  const ranks = [0, 1].map((rank) => startRank(rank, 3, port));
  await reaches(ranks[0], /^rank 2 has not come/);
  const twin = launcherOf(variablesOf(1, 3, port));
  const started = twin.start();
  await reaches({ launcher: twin }, /has a rank 1 already/);
  twin.stop(new Error('enough'));
  await t.throwsAsync(started, { message: 'enough' });
  await works(t, [...ranks, startRank(2, 3, port)]);
});

test.serial('strangers neither end a rendezvous, nor fill it, nor lock a rank out', async (t) => {
  const port = await freePorts();
  const more = { MASTER_ADDR: '127.0.0.1', UDAPL_MPI_SECRET: SECRET };
  const first = startRank(0, 2, port, more);
  await reaches(first, /rank 1 has not come/);
  const call = async () => {
    const socket = connect(port, '127.0.0.1').on('error', () => undefined);
    const [greeting] = await once(socket, 'data');
    return { socket, greeting };
  };
  for (const rest of [Buffer.alloc(4, 0xff), Buffer.from([21, 0, 0, 0, ...Buffer.alloc(21)])]) {
    const { socket, greeting } = await call();
    socket.write(Buffer.concat([greeting, rest]));
    await once(socket, 'close');
  }
  for (let count = 0; count < MAX_CALLERS + 20; count++) await call();
  t.is(first.launcher.callers.size, MAX_CALLERS);
  await works(t, [first, startRank(1, 2, port, more)]);
});

test.serial('neither secret crosses the wire in clear', async (t) => {
  const port = await freePorts();
  const wire = [];
  const tap = await listen(port, (near) => {
    const far = connect(port + 1, '127.0.0.1');
    for (const [from, to] of [
      [near, far],
      [far, near],
    ]) {
      from
        .on('data', (chunk) => wire.push(chunk))
        .on('error', () => to.destroy())
        .pipe(to);
    }
  });
  t.teardown(() => tap.close());
  const [root, member] = [0, 1].map((rank) =>
    launcherOf(variablesOf(rank, 2, port, { UDAPL_MPI_SECRET: SECRET })),
  );
  // Only through the tap.
  member.meeting.ports = [port];
  const directories = await onEach([root, member], async (launcher) => {
    const directory = new Directory(launcher);
    await launcher.start();
    await directory.meet();
    return directory;
  });
  await onEach([root, member], (launcher) => launcher.finalize());
  const seen = Buffer.concat(wire);
  t.true(seen.includes('udapl-rv'));
  t.regex(directories[1].secret, /^\w{64}$/);
  t.false(seen.includes(SECRET) || seen.includes(directories[1].secret));
});

/** Runs a program as three ranks with variables alone, and resolves with how each has ended. */
async function runJob(t, name, ...args) {
  const port = await freePorts();
  const path = `../test/protocols/mpi/programs/${name}.js`;
  return onEach(range(3), (rank) => start(t, path, args, variablesOf(rank, 3, port)).ended);
}

for (const [how, status, cause] of [
  ['unseen', null, /told of rank 2: .* was lost to rank 0: it ended without calling finalize/],
  ['throw', 1, /told of rank 2: .* threw RangeError/],
]) {
  test.serial(
    `with variables alone, the others are told of a rank's failure (${how})`,
    async (t) => {
      const ended = await runJob(t, 'fail', how);
      for (const { stdout } of ended.slice(0, 2)) t.regex(stdout, cause);
      t.is(ended[2].status, status);
    },
  );
}

test.serial('the death of rank 0 fails the others', async (t) => {
  const port = await freePorts();
  const hello = '../test/protocols/mpi/programs/hello.js';
  const first = start(t, hello, ['signal'], variablesOf(0, 2, port));
  const second = start(t, hello, ['signal'], variablesOf(1, 2, port));
  await first.prints(/ready/);
  first.child.kill('SIGKILL');
  t.regex((await second.ended).stderr, /RankFailedError: .* rank 0 was lost to rank 1/);
});

test.serial('with variables alone, every rank exits with the code of an abort', async (t) => {
  t.deepEqual(
    (await runJob(t, 'abort', 7)).map(({ status }) => status),
    [7, 7, 7],
  );
});

test.serial('an init that times out says which ranks are missing', async (t) => {
  const program = '../test/protocols/mpi/programs/gives-up.js';
  const { stderr } = await start(t, program, ['timeout'], variablesOf(0, 12, await freePorts()))
    .ended;
  t.regex(stderr, /gave up waiting .*: ranks 1, 2, 3, 4, 5, 6, 7, 8 and 3 more have not come/);
});
