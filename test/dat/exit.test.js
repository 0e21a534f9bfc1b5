import test from 'ava';
import { ENDINGS } from './endings.js';
import { runProgram } from './helpers.js';

for (const link of ['shm', 'tcp']) {
  const env = { UDAPL_ADAPTER: 'soft', UDAPL_LINKS: link };
  for (const [thread, how, expected] of ENDINGS) {
    test(`${link}: a ${thread} thread ends cleanly by ${how}`, async (t) => {
      const result = await runProgram('ending', [thread, how], { env });
      t.like(result, expected, result.stderr);
    });
  }
}

test("a worker's memory is freed by the next worker, with no help from their parent", async (t) => {
  const { stdout, stderr } = await runProgram('worker-pool');
  t.deepEqual(JSON.parse(stdout), { arenas: 1, leaked: 0 }, stderr);
});

test('a message from a dead worker is not pulled from its freed heap', async (t) => {
  const { stdout, stderr } = await runProgram('dead-sender');
  t.deepEqual(JSON.parse(stdout), { alive: 'success', dead: 'flushed' }, stderr);
});
