/** A lost wake-up shows as a hang. Each of FUZZ_RUNS is ten ping-pongs. */
import test from 'ava';
import { fuzzSettings } from '../fuzz-settings.js';
import { quickOrFull } from '../matrix.js';
import { runProgram } from './helpers.js';

const { numRuns, seed } = fuzzSettings(quickOrFull(50, 200));
const rounds = `${10 * numRuns}`;
const timeout = Math.max(90_000, 50 * numRuns);

for (const link of quickOrFull(['shm'], ['shm', 'tcp'])) {
  for (const progress of quickOrFull(['adaptive'], ['adaptive', 'interrupt'])) {
    test(`${link}, ${progress}: ping-pongs with random pauses never stall`, async (t) => {
      const result = await runProgram('ping-pong', [link, progress, rounds, `${seed}`], {
        timeout,
      });
      t.deepEqual(result, { status: 0, stdout: rounds, stderr: '' });
    });
  }
}
