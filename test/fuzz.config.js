/** `npm run fuzz`: every fuzz test, for much longer than in `npm test` and from a new seed. */
import { randomInt } from 'node:crypto';
import usual from '../ava.config.js';
import { fuzzSettings } from './fuzz-settings.js';

process.env.FUZZ_SEED ||= `${randomInt(1e9)}`;
const { numRuns, seed } = fuzzSettings(10_000);
console.log(`To repeat this run: FUZZ_RUNS=${numRuns} FUZZ_SEED=${seed} npm run fuzz`);

export default {
  ...usual,
  files: ['test/**/fuzz.test.js', 'test/**/*.fuzz.test.js', 'test/**/model.test.js'],
  environmentVariables: {
    ...usual.environmentVariables,
    FUZZ_RUNS: `${numRuns}`,
    FUZZ_SEED: `${seed}`,
  },
  timeout: `${Math.max(numRuns, 600)}s`,
};
