/** What a job does on RDMA devices, here on imitations. The lab runs the same checks on devices. */
import { mock } from 'node:test';
import test from 'ava';
import { init } from 'udapl/mpi';
import { ConnectionRequest } from '../../../dist/dat/connection/connection-request.js';
import { Endpoint } from '../../../dist/dat/endpoint/endpoint.js';
import { quickOrFull } from '../../matrix.js';
import { imitateDevices } from '../imitations.js';
import { regionsMadeBy } from '../registered.js';
import { adapterOf, connectPairs, jobFor, onEach } from './jobs.js';
import {
  bytesFor256Peers,
  copiesNothing,
  MAX_FOR_256_PEERS,
  pinsOnce,
} from './registered-memory.js';

for (const name of imitateDevices()) {
  test.serial(`${name}: 256 peers pin at most a quarter of 256 full sessions`, async (t) => {
    const bytes = await bytesFor256Peers(name, quickOrFull(14, 256));
    t.log(`${(bytes / 2 ** 20).toFixed(1)} MiB`);
    t.true(bytes <= MAX_FOR_256_PEERS);
  });
}

test.serial('an array that goes to several ranks and a window is registered once', (t) =>
  t.notThrowsAsync(pinsOnce('like-roce')),
);

test.serial('arrays that calls make are not staged, and stay transferable', (t) =>
  t.notThrowsAsync(copiesNothing('like-roce')),
);

test.serial(
  "both ends of sessions and of windows' connections have the type of service",
  async (t) => {
    const connect = mock.method(Endpoint.prototype, 'connect').mock;
    const accept = mock.method(ConnectionRequest.prototype, 'accept').mock;
    const worlds = await jobFor(t, 2, { typeOfService: 104 });
    await connectPairs(worlds);
    const sessions = connect.callCount();
    await onEach(worlds, (world) => world.createWindow(Int32Array, 1));
    // The pair shares one, and each rank has one to itself.
    t.deepEqual([connect.callCount(), accept.callCount()], [sessions + 3, sessions + 3]);
    for (const call of [...connect.calls, ...accept.calls]) {
      t.is(call.arguments.at(-1).typeOfService, 104);
    }
  },
);

test.serial(
  'on iWARP each origin connects, since the side that accepts may not send first',
  async (t) => {
    const worlds = await jobFor(t, 2, { adapter: 'like-iwarp' });
    const windows = await onEach(worlds, (world) => world.createWindow(BigInt64Array, 1));
    for (const { job } of worlds) {
      t.true(job.rma.connections.get(1 - job.rank).link.endpoint.connection.isActiveSide);
    }
    t.deepEqual(await onEach([0, 1], (rank) => windows[rank].fetchAdd(5, { at: 1 - rank })), [
      0n,
      0n,
    ]);
  },
);

test.serial(
  'a lost session is called a connection, since the user opened no channel',
  async (t) => {
    const worlds = await jobFor(t, 2);
    await onEach(worlds, (world) => world.barrier());
    const { session } = worlds[0].job.peers.get(1).outbound.wire;
    session.fail('a test broke it');
    t.is(session.error.message, 'the connection broke: a test broke it');
    await t.throwsAsync(worlds[0].receive(), { name: 'RankFailedError' });
  },
);

test.serial(
  'init takes the type of service from its option, or else the environment',
  async (t) => {
    const code = 'DAT_INVALID_PARAMETER';
    for (const text of ['256', '-1', '1.5', ' ', 'lossless']) {
      process.env.UDAPL_MPI_TYPE_OF_SERVICE = text;
      await t.throwsAsync(init({ adapter: 'soft' }), {
        code,
        message: /UDAPL_MPI_TYPE_OF_SERVICE/,
      });
    }
    process.env.UDAPL_MPI_TYPE_OF_SERVICE = '0x68';
    await t.throwsAsync(init({ typeOfService: 256 }), { code, message: /typeOfService/ });
    const world = await init({ adapter: 'soft' });
    t.is(world.job.typeOfService, 104);
    await t.throwsAsync(init({ typeOfService: 8 }), { code: 'DAT_INVALID_STATE' });
    await world.finalize();
  },
);

test.serial('on iWARP each sink has the right that a read would pin it again for', async (t) => {
  const [a, b] = await jobFor(t, 2, { adapter: 'like-iwarp' });
  await connectPairs([a, b]);
  // The first is staged, and the second cached.
  for (const into of [new Float64Array(4000), new Float64Array(40_000)]) {
    const move = () => Promise.all([b.receive({ into }), a.send(into.slice(), { to: 1 })]);
    const [{ region }] = await regionsMadeBy(adapterOf(b), move);
    t.true(region.access.includes('remote-write'));
  }
});
