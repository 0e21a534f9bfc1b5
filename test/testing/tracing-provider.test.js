import test from 'ava';
import { conformanceCases } from 'udapl/testing';
import { casesLike, notPassed, preload, resultsOf } from './helpers.js';
import { trace } from './providers.js';

test.serial(
  'the tracing provider passes the suite, with its peer in another process',
  async (t) => {
    const results = await resultsOf('traced-soft', { peer: 'process', preload });
    t.deepEqual(notPassed(results), []);
    t.is(results.length, conformanceCases.length);
  },
);

test.serial('it traces calls and events in the order in which they happen', async (t) => {
  trace.length = 0;
  const cases = casesLike(/the server may send first/);
  t.deepEqual(notPassed(await resultsOf('traced-soft', { peer: 'worker', preload, cases })), []);
  const lines = trace.filter((line) => line.startsWith('traced-soft qp1 '));
  t.regex(
    lines.map((line) => line.slice('traced-soft qp1 '.length)).join('\n'),
    /^create\n> receive #0, 100 bytes\n.*> connect to .*< established.*< receive #0 success, 100 bytes\n.*close$/s,
  );
});
