import test from 'ava';
import { conformanceCases, runConformance } from 'udapl/testing';

const NOT_IN_PLAIN_IWARP =
  /^((placesOnCompletion|sendWaitsForReceive|immediateData|atomics) is false(, )?)+$/;

const tcp = (iwarp) => ({ links: ['tcp'], iwarp });

const RUNS = {
  'in one thread': { peer: 'thread' },
  'between worker threads': { peer: 'worker' },
  'between processes': { peer: 'process' },
  'over TCP, never spinning': {
    peer: 'process',
    adapterOptions: { ...tcp(), progress: 'interrupt' },
  },
  'over TCP with CRCs and small frames': { adapterOptions: tcp({ crc: true, maxFrameSize: 1400 }) },
  'over plain iWARP': { adapterOptions: tcp({ extensions: false }), maySkip: NOT_IN_PLAIN_IWARP },
};

for (const [title, { maySkip, ...options }] of Object.entries(RUNS)) {
  test.serial(`soft conforms ${title}`, async (t) => {
    const results = [];
    for await (const result of runConformance('soft', options)) results.push(result);
    const excused = ({ outcome, reason }) => outcome === 'skipped' && maySkip?.test(reason);
    t.deepEqual(
      results.filter((result) => result.outcome !== 'passed' && !excused(result)),
      [],
    );
    t.is(results.length, conformanceCases.length);
  });
}
