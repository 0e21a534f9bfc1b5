/**
 * Three ranks on TCP. Rank 1 starts each connection to rank 0 and then computes, while strangers
 * crowd that port. Given a port, this file is the strangers.
 */
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { subscribe } from 'node:diagnostics_channel';
import { connect } from 'node:net';
import { fileURLToPath } from 'node:url';
import { failureOf, range } from '../../../helpers.js';

const CROWD = 300;

/** Resolves when the rank has dropped a silent socket to make room for another. */
async function crowd(port) {
  const keepAlive = setInterval(() => undefined, 1000);
  await new Promise((resolve) => {
    for (const index of range(CROWD)) {
      const socket = connect(port, '127.0.0.1').on('error', () => undefined);
      if (index % 10 === 9) socket.write('GET / HTTP/1.1\r\nHost: localhost\r\n\r\n');
      else socket.on('close', resolve);
      socket.resume().unref();
    }
  });
  clearInterval(keepAlive);
}

if (process.argv[2] !== undefined) {
  await crowd(Number(process.argv[2]));
  process.exit(0);
}

const points = [];
subscribe(
  'udapl:open',
  ({ resource }) => resource.kind === 'service-point' && points.push(resource),
);
let target;
subscribe('udapl:state', ({ state }) => {
  if (state !== 'active-connection-pending' || target === undefined) return;
  execFileSync(process.execPath, [fileURLToPath(import.meta.url), `${target}`]);
  target = undefined;
});

const { init } = await import('udapl/mpi');
const channels = await import('udapl/channel');
const world = await init();
const { rank } = world;

/** Rank 1 learns a port of rank 0 by way of rank 2, so that the two are not connected yet. */
async function tell(point) {
  if (rank === 0) await world.send(point.port, { to: 2 });
  if (rank === 2) await world.send((await world.receive({ from: 0 })).data, { to: 1 });
  if (rank !== 1) return;
  const { data: port } = await world.receive({ from: 2 });
  const refusal = await failureOf(channels.connect({ host: '127.0.0.1', port, token: 'a guess' }));
  assert.equal(refusal.reason, 'peer-rejected');
  // These stay, so the rank's second attempt meets a full table.
  await crowd(port);
  target = port;
}

await tell(points[0]);
if (rank === 1) await world.send('through', { to: 0 });
if (rank === 0) assert.equal((await world.receive()).data, 'through');
if (rank === 0) await world.send('go', { to: 2 });
if (rank === 2) await world.receive({ from: 0 });

// The ranks of one host would connect ahead, before the strangers know the port.
world.job.isOnThisHost = () => false;
const window = await world.createWindow(Int32Array, 1);
await tell(points[1]);
if (rank === 1) await window.put(7, { to: 0 });
await window.fence();
assert.equal(target, undefined);
if (rank === 0) console.log(window.data[0] === 7 ? 'done' : 'wrong');
await window.close();
await world.finalize();
