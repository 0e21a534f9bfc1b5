/** Runs every rank of a job in this process, over real connections and the launcher's PMI server. */
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { connect, createServer } from 'node:net';
import { openAdapter } from 'udapl';
import { PmiServer } from '../../../dist/cli/run/pmi-server.js';
import { World } from '../../../dist/protocols/mpi/communicator.js';
import { Job } from '../../../dist/protocols/mpi/job.js';
import { range } from '../../helpers.js';

/** Two connected sockets. */
async function socketPair() {
  const path = `\0udapl-test-${randomUUID()}`;
  const server = createServer().listen(path);
  const near = connect(path);
  const [[far]] = await Promise.all([once(server, 'connection'), once(near, 'connect')]);
  server.close();
  return [near, far];
}

/** Gives the world of each rank. */
export async function startJob(size, options = {}) {
  const server = new PmiServer(size, (rank, cause) => server.announceFailure(rank, cause));
  return Promise.all(
    range(size).map(async (rank) => {
      const [socket, served] = await socketPair();
      server.serve(rank, served.unref());
      const adapter = openAdapter('soft', options);
      adapter.unreferenced = true;
      return World.join(new Job(adapter, { socket, rank, size }));
    }),
  );
}

/** Calls `program` on every rank at once, and gives the results by rank. */
export const onEach = (ranks, program) => Promise.all(ranks.map((rank) => program(rank)));

/** Like `startJob`, for a job that ends with the test, if it has not failed by then. */
export async function jobFor(t, size, options) {
  const worlds = await startJob(size, options);
  t.teardown(() => Promise.allSettled(worlds.map((world) => world.finalize())));
  return worlds;
}

/** Says whether a promise is still pending once the ranks have had a round of talk. */
export async function isPending(promise, ranks) {
  let pending = true;
  promise.then(
    () => (pending = false),
    () => (pending = false),
  );
  for (let round = 0; round < 3; round++) await onEach(ranks, (rank) => rank.barrier());
  return pending;
}
