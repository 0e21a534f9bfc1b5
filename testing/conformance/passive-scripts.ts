/** Scripts for the passive side of a case, which only supplies or takes data. */
import type { Script } from './case.js';
import {
  assertPattern,
  expectEvents,
  numbered,
  postSlots,
  range,
  READ_WRITE,
  slot,
} from './checks.js';

/** Sends the peer, out of band, the remote segment of a read-write region of `pattern(size, 1)`. */
export const offering =
  (size: number): Script =>
  async (side) => {
    await side.establish();
    side.oobSendRemote(side.filled(size, 1, READ_WRITE).remote());
  };

/** Expects `count` messages of 8 bytes, which together make up `pattern(8 * count, 1)`. */
export const receiving =
  (count: number): Script =>
  async (side) => {
    const { ep, evd } = side.posting({ maxReceives: count });
    const memory = side.zeros(8 * count);
    postSlots(ep, memory);
    await side.establish(ep);
    await expectEvents(evd, numbered('receive success', count));
    assertPattern(memory.bytes, 1);
  };

/**
 * Sends a pattern of seed 1 as 8-byte messages, in batches of these sizes, each after a barrier.
 */
export const sending =
  (...batches: number[]): Script =>
  async (side) => {
    const ep = await side.establish();
    const memory = side.filled(8 * batches.reduce((sum, count) => sum + count), 1);
    let next = 0;
    for (const count of batches) {
      await side.barrier();
      await Promise.all(range(count).map(() => ep.send(slot(memory, next++))));
    }
  };
