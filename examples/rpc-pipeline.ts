/**
 * An RxJS pipeline over five processes. It counts primes, and loses a worker halfway.
 *
 *     node dist/examples/rpc-pipeline.js
 *
 *                ┌─▶ worker ─┐
 *     batches ───┼─▶ worker ─┼──in order──▶ tally ──progress──▶ monitor
 *                └─▶ victim ─┘
 */
import assert from 'node:assert/strict';
import { BehaviorSubject, distinct, lastValueFrom, map, type Observable, range, tap } from 'rxjs';
import { connect, connectPool, serve } from 'udapl/rpc';
import { serveParent, startServer } from './child-server.js';
import { runProgram } from './program.js';

const BATCHES = 200;
const BATCH_SIZE = 10_000;
const KNOWN_COUNT = 148_933;

interface Batch {
  readonly index: number;
  readonly numbers: Uint32Array;
}

const role = process.argv[2];

function isPrime(n: number): boolean {
  for (let d = 2; d * d <= n; d++) if (n % d === 0) return false;
  return n > 1;
}

const worker = {
  /** The pool sends a lost worker's batches to another, so this must be safe to repeat. */
  keepPrimes({ index, numbers }: Batch): Batch {
    // A kill from inside the handler is sure to leave a batch unanswered.
    if (role === 'victim' && index >= BATCHES / 2) process.kill(process.pid, 'SIGKILL');
    return { index, numbers: numbers.filter(isPrime) };
  },
};

/** This is hot: all monitors share it, and one that comes late starts from the present total. */
const progress$ = new BehaviorSubject({ batches: 0, primes: 0 });

const tally = {
  progress: () => progress$,
  async count(batches$: Observable<Batch>) {
    await batches$.forEach(({ index, numbers }) => {
      const { batches, primes } = progress$.value;
      assert.equal(index, batches, 'A batch is out of order');
      progress$.next({ batches: batches + 1, primes: primes + numbers.length });
    });
    progress$.complete();
    return progress$.value;
  },
};

async function drive(): Promise<void> {
  await using first = await startServer('worker');
  await using second = await startServer('worker');
  await using victim = await startServer('victim');
  await using last = await startServer('tally');
  const workers = [first, second, victim].map(({ port }) => ({ port }));
  await using pool = await connectPool<typeof worker>(workers);
  await using sink = await connect<typeof tally>({ port: last.port });
  void victim.exited.then((signal) => {
    console.log(`A worker has ended with ${signal}`);
    // The pool has noticed by itself, but would keep trying to reconnect.
    return pool.remove({ port: victim.port });
  });

  // A monitor that falls behind skips totals, and never holds up the pipeline.
  const monitor$ = sink.stream$('progress', undefined, { overflow: 'drop-oldest' }).pipe(
    distinct(({ batches }) => Math.floor((4 * batches) / BATCHES)),
    tap(({ batches, primes }) => console.log(`Monitor: ${batches} batches, ${primes} primes`)),
  );
  const batches$ = range(BATCHES).pipe(
    map((index) => {
      const numbers = new Uint32Array(BATCH_SIZE).map((_, i) => index * BATCH_SIZE + i);
      return { index, numbers };
    }),
  );
  // An Observable cannot wait, so it is buffered. For a long source, use a generator and `pool.map`.
  const primes$ = pool.map$('keepPrimes', batches$, { concurrency: 12 });
  const [, total] = await Promise.all([lastValueFrom(monitor$), sink.call('count', primes$)]);

  assert.deepEqual(total, { batches: BATCHES, primes: KNOWN_COUNT });
  console.log(`All ${total.batches} batches came once and in order, with ${total.primes} primes`);
}

await runProgram('rpc-pipeline', async () => {
  if (role === undefined) await drive();
  else await serveParent(await serve(role === 'tally' ? tally : worker));
});
