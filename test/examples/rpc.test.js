/** The servers inherit their parent's output streams, so `ended` also shows that none is left. */
import test from 'ava';
import { fails, start, succeeds } from '../cli/programs.js';

/** How many primes lie below each multiple of 500,000, by the batches that reach it. */
const PRIMES = { 0: 0, 50: 41538, 100: 78498, 150: 114155, 200: 148933 };

for (const link of ['shm', 'tcp']) {
  const run = (t, name) => start(t, `examples/rpc-${name}.js`, [], { UDAPL_LINKS: link });

  test.serial(`the cache's GET is one-sided, and survives eviction, over ${link}`, async (t) => {
    const output = await succeeds(t, run(t, 'cache'));
    t.regex(output, /^1000 GETs made 1 call to the server$/m);
    t.regex(output, /^[1-9]\d* GETs raced 500 overwrites, and none was torn or stale$/m);
    t.regex(output, /^An evicted key is a miss, and the reader still has its first connection$/m);
  });

  test.serial(`the pipeline loses a worker and no batch over ${link}`, async (t) => {
    const output = await succeeds(t, run(t, 'pipeline'));
    t.regex(output, /^A worker has ended with SIGKILL$/m);
    t.deepEqual(
      output.match(/^Monitor: .*/gm),
      Object.entries(PRIMES).map(
        ([count, primes]) => `Monitor: ${count} batches, ${primes} primes`,
      ),
    );
    t.regex(output, /^All 200 batches came once and in order, with 148933 primes$/m);
  });

  test.serial(`a checkpoint reaches both receivers over ${link}`, async (t) => {
    const program = run(t, 'checkpoint');
    const output = await succeeds(t, program);
    const [, size, digest] = /^Sending 144 tensors, (\d+) bytes; SHA-256 (\w{64})$/m.exec(output);
    t.deepEqual(
      output.match(/^Receiver .*/gm),
      [1, 2].map((number) => `Receiver ${number} has SHA-256 ${digest}`),
    );
    t.true((await program.ended).stderr.includes(`█ 100% | ${2 * size} of ${2 * size} bytes`));
  });
}

test.serial('the servers end when their parent is killed', async (t) => {
  const program = start(t, 'examples/rpc-pipeline.js', []);
  await program.prints(/Monitor: 0 batches/);
  program.child.kill('SIGKILL');
  t.is((await program.ended).stderr, '');
});

test.serial('a server that cannot start is named', (t) => {
  const program = start(t, 'examples/rpc-cache.js', [], { UDAPL_ADAPTER: 'nothing' });
  return fails(t, program, /No adapter answers to "nothing"[^]*The cache did not start/);
});
