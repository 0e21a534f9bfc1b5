/** A lost wake-up shows as a hang. `npm run fuzz` makes the runs longer, through PING_PONGS. */
import test from 'ava';
import { runProgram } from './helpers.js';

const ROUNDS = process.env.PING_PONGS ?? '2000';
const timeout = Math.max(90_000, 5 * Number(ROUNDS));

for (const link of ['shm', 'tcp']) {
  for (const progress of ['adaptive', 'interrupt']) {
    test(`${link}, ${progress}: ping-pongs with random pauses never stall`, async (t) => {
      const result = await runProgram('ping-pong', [link, progress, ROUNDS], { timeout });
      t.deepEqual(result, { status: 0, stdout: ROUNDS, stderr: '' });
    });
  }
}
