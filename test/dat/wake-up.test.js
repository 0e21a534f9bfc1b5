/** A lost wake-up shows as a hang. PING_PONGS makes the runs longer. */
import test from 'ava';
import { runProgram } from './helpers.js';

const ROUNDS = process.env.PING_PONGS ?? '2000';

for (const link of ['shm', 'tcp']) {
  for (const progress of ['adaptive', 'interrupt']) {
    test(`${link}, ${progress}: ping-pongs with random pauses never stall`, async (t) => {
      const result = await runProgram('ping-pong', [link, progress, ROUNDS]);
      t.deepEqual(result, { status: 0, stdout: ROUNDS, stderr: '' });
    });
  }
}
