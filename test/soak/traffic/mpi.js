/**
 * MPI: one rank's part in a job's traffic. For each visit, the leader broadcasts a random plan, from
 * which every rank works out what to send and what it must receive.
 */
import { randomInt } from 'node:crypto';
import { EventEmitter, once } from 'node:events';
import { bytesOf, checkBytes, MAX_SIZE, oneOf, span, upTo } from '../bytes.js';
import { newTotals } from '../counts.js';
import { failIfStalled } from '../faults.js';

const LEADER = 1;
const MAX_EAGER = 1 << 14;
const SIZE = 1 << 18;

const newPlan = (size) => ({
  shift: randomInt(1, size),
  root: randomInt(size),
  burst: Array.from({ length: upTo(16) }, () => span(upTo(MAX_EAGER))),
  long: span(MAX_EAGER + Math.ceil((upTo(MAX_SIZE / MAX_EAGER - 2) - Math.random()) * MAX_EAGER)),
  block: span(upTo(SIZE)),
  window: span(upTo(SIZE)),
  ownMemory: oneOf(true, false),
});

/** Different bytes for each `index`. */
const partOf = ({ start, length }, index) => bytesOf({ start: start + 8 * index, length });

function xorOf(parts) {
  const result = Buffer.alloc(parts[0].length);
  for (const part of parts) for (let at = 0; at < part.length; at++) result[at] ^= part[at];
  return result;
}

const ringOf = ({ rank, size }, shift) => ({
  to: (rank + shift) % size,
  from: (rank + size - shift) % size,
});

const VISITS = {
  async eager(group, { shift, burst }, check) {
    const { to, from } = ringOf(group, shift);
    const sends = burst.map((each, tag) => group.send(partOf(each, group.rank), { to, tag }));
    for (const [tag, each] of [...burst.entries()].reverse()) {
      check((await group.receive({ from, tag })).data, partOf(each, from));
    }
    await Promise.all(sends);
  },

  async rendezvous(group, { shift, long, ownMemory }, check) {
    const ring = ringOf(group, shift);
    const options = ownMemory ? { ...ring, into: new Uint8Array(long.length) } : ring;
    const { data } = await group.sendReceive(partOf(long, group.rank), options);
    check(data, partOf(long, ring.from));
  },

  async collectives(group, { root, block }, check) {
    const { rank, size } = group;
    const forEachRank = (indexOf) =>
      Array.from({ length: size }, (_, other) => partOf(block, indexOf(other)));
    const parts = forEachRank((other) => other);
    const [broadcast, reduced, gathered, exchanged] = await Promise.all([
      group.broadcast(parts[rank], { root }),
      group.allReduce(parts[rank], 'bit-xor'),
      group.allGather(parts[rank]),
      group.allToAll(forEachRank((to) => rank * size + to)),
    ]);
    check(broadcast, parts[root]);
    check(reduced, xorOf(parts));
    parts.forEach((part, from) => check(gathered[from], part));
    forEachRank((from) => from * size + rank).forEach((part, from) => check(exchanged[from], part));
  },

  async window(group, { shift, window: contents, ownMemory }, check) {
    const { rank, size } = group;
    const { to, from } = ringOf(group, shift);
    const window = await (ownMemory
      ? group.createWindow(new Uint8Array(contents.length))
      : group.createWindow(Uint8Array, contents.length));
    await window.put(partOf(contents, rank), { to });
    await window.fence();
    check(window.data, partOf(contents, from));
    await window.fence();
    await window.lock(to);
    await window.accumulate(partOf(contents, size), 'bit-xor', { to });
    check(await window.get({ from: to }), xorOf([partOf(contents, rank), partOf(contents, size)]));
    await window.unlock(to);
    await window.close();
  },
};

export class Rank {
  totals = newTotals(Object.keys(VISITS));
  #world;
  #events = new EventEmitter();
  /** The leader starts visits while this is positive. */
  #demand = 0;
  #isFinished = false;
  #visit = undefined;

  /** Resolves once the job has made the connections and the buffers that it keeps for good. */
  static async join(world) {
    await world.allToAll(new Uint8Array(world.size));
    const window = await world.createWindow(new Uint8Array(1));
    for (let to = 0; to < world.size; to++) {
      await window.put(0, { to });
      await window.accumulate(0, 'sum', { to });
    }
    await window.close();
    const rank = new Rank();
    rank.#world = world;
    return rank;
  }

  /** Takes part in each visit. Resolves once the job has finalized. */
  async run() {
    const world = this.#world;
    for (;;) {
      const own = world.rank === LEADER ? await this.#nextPlan() : undefined;
      const plan = await world.broadcast(own, { root: LEADER });
      if (plan === null) return world.finalize();
      this.totals.visits++;
      await failIfStalled(this.#follow(plan), 'The mpi stalled');
      this.#visit = undefined;
      this.#events.emit('visited');
    }
  }

  /** On the leader: visits go on until each `work` has had its `rest`. */
  work() {
    this.#demand++;
    this.#events.emit('change');
  }

  async rest() {
    if (--this.#demand === 0 && this.#visit !== undefined) await this.verify();
  }

  /** On the leader: ends the job. */
  finish() {
    this.#isFinished = true;
    this.#events.emit('change');
  }

  /** Resolves once the current visit, or else the next, has succeeded. */
  async verify() {
    await once(this.#events, 'visited');
  }

  async #nextPlan() {
    while (this.#demand === 0 && !this.#isFinished) await once(this.#events, 'change');
    return (this.#visit = this.#isFinished ? null : newPlan(this.#world.size));
  }

  async #follow(plan) {
    const group = await this.#world.duplicate();
    for (const [operation, visit] of Object.entries(VISITS)) {
      await visit(group, plan, (actual, expected) => {
        this.totals.bytes[operation] += checkBytes(actual, expected);
      });
    }
    await group.close();
  }
}
