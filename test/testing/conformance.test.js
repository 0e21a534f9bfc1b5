/** Runs the conformance suite on `soft` and on the tracing provider, and tests its runner. */
import test from 'ava';
import { conformanceCases } from 'udapl/testing';
import { fullMatrix, quickOrFull } from '../matrix.js';
import { casesLike, notPassed, preload, resultsOf } from './helpers.js';
import { trace } from './providers.js';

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

const QUICK_RUNS = {
  'over shared memory between processes': RUNS['over shared memory between processes'],
  'over TCP, in the basic topics': {
    adapterOptions: tcp(),
    cases: casesLike(/^((dis)?connecting|messages|one-sided|protection|immediate data|atomics):/),
  },
};

for (const [title, { maySkip, ...options }] of Object.entries(quickOrFull(QUICK_RUNS, RUNS))) {
  test.serial(`soft conforms ${title}`, async (t) => {
    const results = await resultsOf('soft', options);
    const unexcused = ({ outcome, reason }) => outcome === 'failed' || !maySkip?.test(reason);
    t.deepEqual(notPassed(results).filter(unexcused), []);
    t.is(results.length, (options.cases ?? conformanceCases).length);
  });
}

if (fullMatrix) {
  test.serial('the tracing provider conforms, with its peer in another process', async (t) => {
    const results = await resultsOf('traced-soft', { peer: 'process', preload });
    t.deepEqual(notPassed(results), []);
    t.is(results.length, conformanceCases.length);
  });
}

test.serial('the tracing provider logs calls and events in order', async (t) => {
  trace.length = 0;
  const cases = casesLike(/the server may send first/);
  t.deepEqual(notPassed(await resultsOf('traced-soft', { peer: 'worker', preload, cases })), []);
  const lines = trace.filter((line) => line.startsWith('traced-soft qp1 '));
  t.regex(
    lines.map((line) => line.slice('traced-soft qp1 '.length)).join('\n'),
    /^create\n> receive #0, 100 bytes\n.*> connect to .*< established.*< receive #0 success, 100 bytes\n.*close$/s,
  );
});

test('each case has a name of its own', (t) => {
  t.is(new Set(conformanceCases).size, conformanceCases.length);
});

for (const [adapter, pattern, reason] of [
  ['wrong-lengths', /a completion describes/, /The server failed.*length: 32/s],
  ['grants-all', /^protection: a write without the right/, /Missing expected rejection/],
  ['dirty-memory', /new memory is zeroed/, /Byte 0 of 1 is 1, not 0/],
]) {
  test.serial(`the suite finds the fault of ${adapter}`, async (t) => {
    const [result] = await resultsOf(adapter, { preload, cases: casesLike(pattern) });
    t.is(result.outcome, 'failed');
    t.regex(result.reason, reason);
  });
}

for (const peer of quickOrFull(['thread'], ['thread', 'worker', 'process'])) {
  test(`a case that hangs fails at its deadline, and the next one runs: ${peer}`, async (t) => {
    const cases = [...casesLike(/may have no segments/), ...casesLike(/agree on their addresses/)];
    const timeout = quickOrFull(2500, 5000);
    const results = await resultsOf('never-receives', { peer, preload, cases, timeout });
    t.like(results, [{ outcome: 'failed' }, { outcome: 'passed' }]);
    t.regex(results[0].reason, new RegExp(`more than ${timeout} ms.*The receive was flushed`, 's'));
  });
}

test.serial('completions that overtake the handshake are held back until it ends', async (t) => {
  const cases = casesLike(/instant of connection|after its own established|too long fails one/);
  const results = await resultsOf('late-handshake', { peer: 'process', preload, cases });
  t.deepEqual(notPassed(results), []);
  t.is(results.length, 4);
});

test.serial('a skip names the attribute that is lacking', async (t) => {
  const cases = casesLike(/^atomics: fetch-add/);
  const adapterOptions = { links: ['tcp'], iwarp: { extensions: false } };
  t.deepEqual(await resultsOf('soft', { cases, adapterOptions }), [
    { name: cases[0], outcome: 'skipped', reason: 'atomics is false' },
  ]);
});

test.serial('a provider that is missing at the peer fails the case, and says so', async (t) => {
  const cases = casesLike(/agree on their addresses/);
  const [{ reason }] = await resultsOf('traced-soft', { peer: 'worker', cases });
  t.regex(reason, /The server failed.*No adapter answers to "traced-soft"/);
});

test.serial('bad options are refused before anything runs', async (t) => {
  const code = 'DAT_INVALID_PARAMETER';
  for (const options of [
    { peer: 'remote' },
    { cases: ['no such case'] },
    { cases: 'all' },
    { timeout: 0 },
    { preload: './providers.js' },
    { adapter: 'soft' },
  ]) {
    await t.throwsAsync(resultsOf('soft', options), { code });
  }
  await t.throwsAsync(resultsOf('absent'), { code: 'DAT_PROVIDER_NOT_FOUND' });
});
