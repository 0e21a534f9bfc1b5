import test from 'ava';
import { conformanceCases } from 'udapl/testing';
import { notPassed, resultsOf } from './helpers.js';

const NOT_IN_PLAIN_IWARP =
  /^((placesOnCompletion|sendWaitsForReceive|immediateData|atomics) is false(, )?)+$/;

const shm = { links: ['shm'] };
const tcp = (iwarp) => ({ links: ['tcp'], iwarp });

const RUNS = {
  'over shared memory in one thread': { peer: 'thread', adapterOptions: shm },
  'over shared memory between worker threads': { peer: 'worker', adapterOptions: shm },
  'over shared memory between processes': { peer: 'process', adapterOptions: shm },
  'over shared memory, never spinning': {
    peer: 'process',
    adapterOptions: { ...shm, progress: 'interrupt' },
  },
  'over TCP between worker threads': { peer: 'worker', adapterOptions: tcp() },
  'over TCP between processes': { peer: 'process', adapterOptions: tcp() },
  'over TCP, never spinning': {
    peer: 'process',
    adapterOptions: { ...tcp(), progress: 'interrupt' },
  },
  'over TCP with CRCs and small frames': { adapterOptions: tcp({ crc: true, maxFrameSize: 1400 }) },
  'over plain iWARP': { adapterOptions: tcp({ extensions: false }), maySkip: NOT_IN_PLAIN_IWARP },
};

for (const [title, { maySkip, ...options }] of Object.entries(RUNS)) {
  test.serial(`soft conforms ${title}`, async (t) => {
    const results = await resultsOf('soft', options);
    const unexcused = ({ outcome, reason }) => outcome === 'failed' || !maySkip?.test(reason);
    t.deepEqual(notPassed(results).filter(unexcused), []);
    t.is(results.length, conformanceCases.length);
  });
}
