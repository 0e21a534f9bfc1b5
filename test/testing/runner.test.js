import test from 'ava';
import { conformanceCases } from 'udapl/testing';
import { casesLike, notPassed, preload, resultsOf } from './helpers.js';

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

for (const peer of ['thread', 'worker', 'process']) {
  test(`a case that hangs fails at its deadline, and the next one runs: ${peer}`, async (t) => {
    const cases = [...casesLike(/may have no segments/), ...casesLike(/agree on their addresses/)];
    const results = await resultsOf('never-receives', { peer, preload, cases, timeout: 5000 });
    t.like(results, [{ outcome: 'failed' }, { outcome: 'passed' }]);
    t.regex(results[0].reason, /took more than 5000 ms.*The receive was flushed/s);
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
  await import(preload);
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
