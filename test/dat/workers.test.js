import test from 'ava';
import { runProgram } from './helpers.js';

test('a worker terminated in mid-traffic costs the process nothing', async (t) => {
  const { status, stdout, stderr } = await runProgram('worker');
  t.deepEqual({ status, stderr }, { status: 0, stderr: '' });
  t.deepEqual(JSON.parse(stdout), { reasons: ['broken'], leaked: 0 });
});

for (const [cause, link] of Object.entries({ forbidden: 'tcp', scarce: 'shm' })) {
  test(`a worker that cannot note what it holds still works, and is released: ${cause}`, async (t) => {
    const result = await runProgram('worker-without-ledger', [cause]);
    t.like(result, { status: 0, stdout: link });
    t.regex(result.stderr, link === 'tcp' ? /UDAPL_SLOW_PATH.*memfd_create/ : /^$/);
  });
}
