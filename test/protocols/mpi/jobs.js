/** Runs every rank of a job in this process, over real connections and the launcher's PMI server. */
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { connect, createServer } from 'node:net';
import { openAdapter } from 'udapl';
import { PmiServer } from '../../../dist/cli/run/pmi-server.js';
import { World } from '../../../dist/protocols/mpi/communicator.js';
import { Job } from '../../../dist/protocols/mpi/job.js';
import { PmiLauncher } from '../../../dist/protocols/mpi/launch/pmi.js';
import { range } from '../../helpers.js';
import { quickOrFull } from '../../matrix.js';

export const LINKS = quickOrFull(['shm'], ['shm', 'tcp']);

/** Two connected sockets. */
async function socketPair() {
  const path = `\0udapl-test-${randomUUID()}`;
  const server = createServer().listen(path);
  const near = connect(path);
  const [[far]] = await Promise.all([once(server, 'connection'), once(near, 'connect')]);
  server.close();
  return [near, far];
}

const resources = new WeakMap();

/** The adapter that `startJob` opened for a rank. */
export const adapterOf = (world) => resources.get(world).adapter;

/**
 * Closes what a rank leaves to the end of its process: the adapter, if the job has failed or has an
 * open window, and the launcher's socket, which a failed job keeps for `abort`.
 */
export function release(world) {
  const { adapter, socket } = resources.get(world);
  adapter.close();
  socket?.destroy();
}

/** Returns a function that gives a rank its launch. A quiet launcher passes no failure on. */
export function launcherFor(size, isQuiet = false) {
  const server = new PmiServer(
    size,
    (rank, cause) => isQuiet || server.announceFailure(rank, cause),
  );
  return async (rank) => {
    const [socket, served] = await socketPair();
    server.serve(rank, served.unref());
    return { socket, rank, size };
  };
}

/** Does what `init` does, which a process can call only once. */
export async function join(launch, options = {}, ownsAdapter = true) {
  const { adapter: name = 'soft', typeOfService, ...adapterOptions } = options;
  const adapter = openAdapter(name, adapterOptions);
  const isPmi = typeof launch === 'object';
  const launcher = isPmi ? (events) => new PmiLauncher(launch, events) : launch;
  const job = new Job(adapter, ownsAdapter, launcher, typeOfService);
  await job.meet();
  const world = await World.join(job);
  resources.set(world, { adapter, socket: launch?.socket });
  return world;
}

/** Resolves with the world of each rank. Options other than these two are as for `join`. */
export function startJob(size, { quietLauncher, ownsAdapter, ...adapterOptions } = {}) {
  const launch = launcherFor(size, quietLauncher);
  return onEach(range(size), async (rank) => join(await launch(rank), adapterOptions, ownsAdapter));
}

/** Calls `program` on every rank at once, and resolves with the results by rank. */
export const onEach = (ranks, program) => Promise.all(ranks.map((rank) => program(rank)));

/**
 * Connects two ranks from one side. If both dial, as in a collective, the session that is dropped
 * may outlast the call. `high` receives only afterwards, since a rank that waits dials the next.
 */
export async function connectPair(low, high) {
  await low.send(0, { to: high.rank });
  await high.receive();
}

export async function connectPairs(worlds) {
  for (const low of worlds) {
    for (const high of worlds.slice(low.rank + 1)) await connectPair(low, high);
  }
}

/** Like `startJob`, for a job that ends with the test, if it has not failed by then. */
export async function jobFor(t, size, options) {
  const worlds = await startJob(size, options);
  t.teardown(async () => {
    await Promise.allSettled(worlds.map((world) => world.finalize()));
    worlds.forEach(release);
  });
  return worlds;
}

/** Resolves with whether a promise is still pending after three barriers among the ranks. */
export async function isPending(promise, ranks) {
  let pending = true;
  promise.then(
    () => (pending = false),
    () => (pending = false),
  );
  for (let round = 0; round < 3; round++) await onEach(ranks, (rank) => rank.barrier());
  return pending;
}
