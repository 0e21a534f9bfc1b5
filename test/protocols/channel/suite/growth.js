/** What a channel holds while its peer stalls, and once it is idle. */
import assert from 'node:assert/strict';
import { pattern, range, until } from '../../../helpers.js';
import { assertBytes, collect, KiB, MiB, numbered, numberOf, SMALL } from './rig.js';

const OVERHEAD = 64;

/** Two sweeps with no traffic between them make a connection idle. */
function sweepTwice({ session }) {
  for (let i = 0; i < 2; i++) session.shared.idleSweep.sweep();
}

/** Sends numbered messages until `trySend` refuses. The peer is in this thread, so it reads none. */
function fill(channel, sizeOf) {
  let cost = 0;
  let count = 0;
  for (; channel.trySend(numbered(count, sizeOf(count))); count++) cost += sizeOf(count) + OVERHEAD;
  return { count, cost };
}

export default {
  async 'trySend takes a window of messages of any size while the peer reads none'(rig) {
    const window = 2 * MiB;
    for (const sizeOf of [() => 4 * KiB, (i) => [132, 9000, 100 * KiB][i % 3]]) {
      const [a, b] = await rig.pair({ window });
      const { count, cost } = fill(a, sizeOf);
      assert.ok(Math.abs(cost - window) < 200 * KiB, `it took ${cost} bytes`);
      const [messages] = await Promise.all([collect(b), a.end()]);
      assert.deepEqual(messages.map(numberOf), range(count));
    }
  },

  async 'an empty message from trySend keeps its place behind a large one'(rig) {
    const [a, b] = await rig.pair();
    const lengths = [2 * MiB, 0, 1];
    for (const length of lengths) assert.ok(a.trySend(new Uint8Array(length)));
    const [messages] = await Promise.all([collect(b), a.end()]);
    assert.deepEqual(
      messages.map(({ data }) => data.length),
      lengths,
    );
  },

  async "a peer's window does not choose how much a sender buffers"(rig) {
    const [a] = await rig.pair({ window: 512 * KiB }, { window: 1024 * MiB });
    fill(a, () => 4 * KiB);
    assert.ok(a.bufferedAmount > 256 * KiB && a.bufferedAmount <= 512 * KiB);
  },

  async 'an idle channel gives up its buffers, and then works as before'(rig) {
    const [a, b] = await rig.pair();
    const regions = () => rig.adapter.resources()['local-region'];
    const fresh = regions();
    for (let round = 0; round < 3; round++) {
      for (const size of [1, 300 * KiB, ...range(9).map(() => SMALL), 40 * KiB]) {
        const bytes = pattern(size, round);
        const [{ data }] = await Promise.all([b.receive({ borrow: true }), a.send(bytes)]);
        assertBytes(data, bytes);
      }
      await Promise.all([a.send([]), b.receive(), a.flush()]);
      await until(() => (sweepTwice(a), regions() === fresh));
    }
  },

  async 'a sweep at any moment damages no message'(rig) {
    const [a, b] = await rig.pair();
    const sizes = range(60).map((i) => [7, SMALL, 5000, 70 * KiB][i % 4]);
    const sending = (async () => {
      for (const [i, size] of sizes.entries()) {
        await a.send(pattern(size, i));
        sweepTwice(a);
        rig.adapter.progress();
        sweepTwice(a);
      }
    })();
    for (const [i, size] of sizes.entries()) {
      assertBytes((await b.receive()).data, pattern(size, i));
      sweepTwice(b);
    }
    await sending;
  },
};
