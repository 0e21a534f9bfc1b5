/**
 * Makes each call hot with a mix of resizable and ordinary arrays, and then gives it a detached one.
 * Prints the outcomes.
 */
import { connect, listen } from 'udapl/channel';
import { init } from 'udapl/mpi';
import { createSocket } from 'udapl/rds';
import { detach, outcomeOf } from '../mpi/hostile.js';

const ROUNDS = 20_000;

const world = await init({ adapter: 'soft' });
const server = await listen({ adapter: 'soft', host: '127.0.0.1', port: 0 });
const [channel, { value: far }] = await Promise.all([
  connect({ adapter: 'soft', host: '127.0.0.1', port: server.port }),
  server[Symbol.asyncIterator]().next(),
]);
const socket = createSocket({ adapter: 'soft', servicePort: 0 });
const address = await socket.bind();

/** Each calls `lose` at the last moment at which the array may go. */
const calls = {
  'channel send': (array, lose) => (lose(), channel.send(array).then(() => far.receive())),
  'channel send of a list': (array, lose) => (
    lose(),
    channel.send([array]).then(() => far.receive())
  ),
  'RDS send': (array, lose) => (lose(), socket.send(array, address).then(() => socket.receive())),
  'MPI send': (array, lose) => (lose(), world.send(array, { to: 0 }).then(() => world.receive())),
  'MPI receive': (into, lose) => {
    const received = world.receive({ into });
    lose();
    return world.send(new Uint8Array(8), { to: 0 }).then(() => received);
  },
  'MPI allReduce': (array, lose) => (lose(), world.allReduce(array, 'max')),
};

// The first detachment in a process discards all optimised code.
detach(new Uint8Array(8));
const arrays = [new Uint8Array(8), new Uint8Array(new ArrayBuffer(8, { maxByteLength: 16 }))];
const outcomes = {};
for (const [name, call] of Object.entries(calls)) {
  for (let round = 0; round < ROUNDS; round++) await call(arrays[round % 2], () => undefined);
  const array = new Uint8Array(8);
  outcomes[name] = String(await outcomeOf((async () => call(array, () => detach(array)))()));
}
console.log(JSON.stringify(outcomes));
for (const open of [channel, far, server, socket]) open[Symbol.dispose]();
