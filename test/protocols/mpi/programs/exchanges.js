/** Runs each short exchange in a tight loop, until a timer has fired several times on every rank. */
import { deepStrictEqual, strictEqual } from 'node:assert';
import { init } from 'udapl/mpi';

const ROUNDS = 2000;
const TICKS = 5;

const world = await init();
const { rank, size } = world;
const partner = (rank ^ 1) < size ? rank ^ 1 : null;
const into = new Float64Array(2);

const exchanges = {
  async pingPong(round) {
    if (partner === null) return;
    if (rank < partner) await world.send(Float64Array.of(round, rank), { to: partner });
    await world.receive({ from: partner, into });
    if (rank > partner) await world.send(Float64Array.of(round, rank), { to: partner });
    deepStrictEqual([...into], [round, partner]);
  },
  barrier: async () => strictEqual(await world.barrier(), undefined),
  async allReduce(round) {
    await world.allReduce(Float64Array.of(round, 1), 'sum', { into });
    deepStrictEqual([...into], [round * size, size]);
  },
  async orderedAllReduce() {
    const ranks = await world.allReduce(`${rank}`, (left, right) => left + right);
    strictEqual(ranks, '0123456789'.slice(0, size));
  },
  async allGather(round) {
    deepStrictEqual(await world.allGather(round), new Array(size).fill(round));
  },
};

let ticks = 0;
const timer = setInterval(() => ticks++, 1);
for (const [name, exchange] of Object.entries(exchanges)) {
  ticks = 0;
  do {
    for (let round = 0; round < ROUNDS; round++) await exchange(round);
  } while ((await world.allReduce(ticks, 'min')) < TICKS);
  if (rank === 0) console.log(name);
}
clearInterval(timer);
