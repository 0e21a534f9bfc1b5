/**
 * A rank dies before any other has connected to it, and the launcher reports nothing. Each test waits
 * for timers of a second, so they run at once.
 */
import test from 'ava';
import { failureOf, until } from '../../../helpers.js';
import { adapterOf, connectPairs, jobFor, onEach } from '../jobs.js';

/** Returns the ranks of a job but its last, which is dead. */
async function survivorsOf(t, size) {
  const worlds = await jobFor(t, size, { quietLauncher: true });
  adapterOf(worlds.at(-1)).close();
  return worlds.slice(0, -1);
}

/** The last call is that of the rank before the dead one. */
async function allFail(t, calls, rank) {
  const errors = await onEach(calls, failureOf);
  for (const { name } of errors) t.is(name, 'RankFailedError');
  t.is(errors.at(-1).rank, rank);
}

test('a wait for any rank finds a dead one, while a connected rank lives', async (t) => {
  const worlds = await survivorsOf(t, 3);
  await connectPairs(worlds);
  await allFail(t, [worlds[0].receive()], 2);
});

for (const [what, wait] of Object.entries({
  receive: (world) => world.receive({ from: 0 }),
  'synchronous send': (world) => world.send(0, { to: 0, tag: 1, synchronous: true }),
})) {
  test(`a ${what} that waits for a live rank learns of a dead one`, async (t) => {
    const [a, b] = await survivorsOf(t, 3);
    await allFail(t, [a.receive({ from: 1, tag: 0 }), wait(b)], 2);
  });
}

for (const call of ['barrier', 'finalize']) {
  test(`${call} does not wait for a dead rank`, async (t) => {
    const calls = (await survivorsOf(t, 4)).map((world) => world[call]());
    await allFail(t, calls, 3);
  });
}

test('a rank that dies while it and another connect to each other is named', async (t) => {
  const [low, high] = await jobFor(t, 2, { quietLauncher: true });
  // The lower rank answers as if its own connection were on the way.
  low.job.peerAt(1).isConnecting = true;
  const { network } = low.job;
  const { sendHandshake } = network;
  let hasAnswered = false;
  network.sendHandshake = (...given) => {
    sendHandshake.apply(network, given);
    hasAnswered = true;
  };
  const waiting = high.receive({ from: 0 });
  await until(() => hasAnswered);
  high.progress();
  adapterOf(low).close();
  await allFail(t, [waiting], 0);
});

test('live ranks that all wait for any rank connect to few others', async (t) => {
  const size = 10;
  const worlds = await jobFor(t, size);
  const waits = worlds.map((world) => world.receive());
  await until(() => worlds.every(({ job, rank }) => job.peers.get((rank + 1) % size)?.isConnected));
  for (const { job } of worlds) t.true(job.peers.size <= 7);
  await onEach(worlds, (world) => world.send(0, { to: world.rank }));
  await Promise.all(waits);
});
