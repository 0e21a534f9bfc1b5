import test from 'ava';
import { runProgram } from './helpers.js';

test('a worker terminated in mid-traffic costs the process nothing', async (t) => {
  const { status, stdout, stderr } = await runProgram('worker');
  t.deepEqual({ status, stderr }, { status: 0, stderr: '' });
  t.deepEqual(JSON.parse(stdout), { reasons: ['broken'], leaked: 0 });
});
