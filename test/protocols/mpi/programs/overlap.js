/**
 * Rank 0 starts sends, and then blocks until rank 1 reports through a file that it has them all. So
 * the job ends only if receives need nothing of their sender. The argument is a folder that both share.
 */
import assert from 'node:assert/strict';
import { readdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { init, strided } from 'udapl/mpi';
import { fill, isIntact, numbers, resizable } from '../hostile.js';

const [folder, longest = 600_000] = process.argv.slice(2);
const world = await init();
const LONG = Number(longest);
const received = await world.broadcast(numbers(LONG));
const window = await world.createWindow(Float64Array, 10_000);
const everyOther = (length) => {
  const wide = Float64Array.from({ length: 2 * length }, (_, i) => (i % 2 ? 0 : i / 2 + 1));
  return strided(wide, { shape: [length], strides: [2] });
};

/** By name, the messages of one round, and the options of their sends. */
const ROUNDS = {
  'just too long to be eager': [[numbers(2049)]],
  'long enough to register': [[numbers(9000), numbers(LONG)]],
  'with a short last read': [[numbers(Math.min(2 ** 18, LONG) + 1)]],
  'made by a call': [[received]],
  resizable: [[fill(new Float64Array(resizable(LONG)), 0)]],
  'in a window': [[fill(window.data, 0)]],
  strided: [[everyOther(5000)]],
  serialised: [[{ nested: numbers(9000) }]],
  synchronous: [[numbers(0), numbers(3)], { synchronous: true }],
};

const pause = new Int32Array(new SharedArrayBuffer(4));
const blockUntil = (file) => {
  while (!readdirSync(folder).includes(file)) Atomics.wait(pause, 0, 0, 2);
};

for (const isPostedFirst of [true, false]) {
  for (const [name, [messages, options]] of Object.entries(ROUNDS)) {
    const file = `${world.adapter} ${name} ${isPostedFirst}`;
    const receiveAll = () => messages.map((_, tag) => world.receive({ from: 0, tag }));
    const posted = world.rank === 1 && isPostedFirst ? receiveAll() : undefined;
    await world.barrier();
    if (world.rank === 0) {
      const sent = messages.map((data, tag) => world.send(data, { to: 1, tag, ...options }));
      blockUntil(file);
      await Promise.all(sent);
    } else {
      if (!isPostedFirst) await world.probe({ from: 0, tag: messages.length - 1 });
      for (const { data, tag } of await Promise.all(posted ?? receiveAll())) {
        const { length } = messages[tag].nested ?? messages[tag];
        assert.ok(isIntact(data.nested ?? data, length), name);
      }
      writeFileSync(join(folder, file), '');
    }
  }
}
await window.close();
if (world.rank === 0) console.log(`${world.adapter}: every receive overlapped its sender's work`);
await world.finalize();
