/**
 * Windows between real processes. The arguments are what to do, the options of `createWindow` as
 * JSON, and then those of the adapter. The ranks signal each other through files in FOLDER, so that
 * one can wait with its event loop stopped.
 */
import assert from 'node:assert/strict';
import { existsSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { init } from 'udapl/mpi';

const [scenario, ...given] = process.argv.slice(2);
const [options, adapterOptions] = given.map((text) => JSON.parse(text));
const world = await init({ adapter: 'soft', adapterOptions });
const { rank, size } = world;

const flag = (name) => join(process.env.FOLDER, name);
const raise = (name) => writeFileSync(flag(name), '');
const nap = () => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 1);

function computeUntil(name, step = nap) {
  while (!existsSync(flag(name))) step();
}

/** Rank 0 computes from the moment it leaves `createWindow`, until rank 1 has used every call. */
async function passive(step) {
  const doubles = await world.createWindow(Float64Array, 2000, options);
  if (rank === 0) computeUntil('doubles', step);
  else {
    await doubles.lock(0);
    await doubles.put(new Float64Array(2000).fill(1), { to: 0 });
    await doubles.accumulate(new Float64Array(2000).fill(3), 'product', { to: 0 });
    await doubles.unlock(0);
    assert.equal((await doubles.get({ from: 0 }))[1999], 3);
    raise('doubles');
  }
  const counter = await world.createWindow(BigInt64Array, 1, options);
  if (rank === 0) computeUntil('counter', step);
  else {
    assert.equal(await counter.fetchAdd(2, { at: 0 }), 0n);
    assert.equal(await counter.compareSwap(2, 5, { at: 0 }), 2n);
    assert.equal(await counter.fetchAccumulate(9n, 'max', { to: 0 }), 5n);
    raise('counter');
  }
  await doubles.fence();
  if (rank === 0) console.log(`${doubles.data[0]} ${counter.data[0]}`);
}

/** Rank 1 computes right after its calls, until rank 0 has seen their effects. */
async function busyOrigin() {
  const window = await world.createWindow(Float64Array, 2, options);
  if (rank === 1) {
    void window.put(1, { to: 0 });
    void window.accumulate(2, 'sum', { to: 0, offset: 1 });
    computeUntil('seen');
  } else {
    while (String(await window.get({ from: 0 })) !== '1,2');
    raise('seen');
    console.log('seen');
  }
}

async function contend() {
  const ROUNDS = 150;
  const floats = await world.createWindow(Float32Array, 600, options);
  const words = await world.createWindow(BigUint64Array, 2, options);
  const ones = new Float32Array(598).fill(1);
  for (let round = 0; round < ROUNDS; round++) {
    await floats.accumulate(ones, 'sum', { to: 0, offset: 2 });
    // Adding 2 and flipping the lowest bit commute, so only a lost update changes the result.
    await words.fetchAdd(2, { at: 0 });
    await words.accumulate(1n, 'bit-xor', { to: 0 });
    const shared = round % 3 === 0;
    await floats.lock(0, { shared });
    const [first, second] = await floats.get({ from: 0, length: 2 });
    assert.equal(first, second);
    if (!shared) {
      await floats.put(first + 1, { to: 0 });
      if (options.shared) floats.dataOf(0)[1]++;
      else void floats.put(first + 1, { to: 0, offset: 1 });
    }
    await floats.unlock(0);
  }
  await floats.fence();
  if (rank > 0) return;
  assert.ok(floats.data.subarray(2).every((sum) => sum === size * ROUNDS));
  console.log(`${floats.data[1]} ${words.data[0]}`);
}

/** Rank 0, which made the memory and holds its lock, is killed. */
async function crash() {
  const window = await world.createWindow(Int32Array, 100_000, options);
  const theirs = window.dataOf(0);
  if (rank === 0) await window.lock(0);
  window.data.fill(7);
  await window.fence();
  if (rank === 0) {
    computeUntil('waiting');
    process.kill(process.pid, 'SIGKILL');
  }
  const waiting = window.lock(0).catch((error) => error);
  raise('waiting');
  const error = await waiting;
  const last = theirs.at(-1);
  await window.close();
  console.log(`${error.name} ${error.rank} ${last} ${theirs.at(-1)}`);
}

await {
  passive,
  progress: () => passive(() => world.progress() || nap()),
  busyOrigin,
  contend,
  crash,
}[scenario]();
