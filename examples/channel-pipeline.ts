/**
 * An RxJS pipeline over three processes, joined by channels: it counts the primes below a limit.
 *
 *     node dist/examples/channel-pipeline.js [--below 5000000]
 *
 *     numbers ──channel──▶ filter ──channel──▶ tally
 *
 * The filter is by far the slowest stage, yet nothing piles up in front of it: `consume` returns
 * credit only as its handler finishes, and `send` waits for credit.
 */
import { fork } from 'node:child_process';
import { once } from 'node:events';
import { parseArgs } from 'node:util';
import { concatMap, firstValueFrom, lastValueFrom, range, reduce } from 'rxjs';
import { type Channel, connect, listen, type Message } from 'udapl/channel';
import { integer, runProgram } from './program.js';

const BATCH = 50_000;

/** A message's data is aligned, so it can be viewed as numbers with no copy. */
const numbersOf = ({ data }: Message): Uint32Array =>
  new Uint32Array(data.buffer, data.byteOffset, data.length / 4);

function isPrime(n: number): boolean {
  if (n % 2 === 0) return n === 2;
  for (let d = 3; d * d <= n; d += 2) if (n % d === 0) return false;
  return n > 1;
}

async function numbers(below: number, output: Channel): Promise<void> {
  const batch = (first: number): Uint32Array =>
    new Uint32Array(Math.min(BATCH, below - first)).map((_, i) => first + i);
  const sent$ = range(Math.ceil(below / BATCH)).pipe(
    concatMap((i) => output.send(batch(i * BATCH))),
  );
  await lastValueFrom(sent$);
}

async function filter(below: number, output: Channel): Promise<void> {
  const input = await start('numbers', below);
  await lastValueFrom(input.consume((message) => output.send(numbersOf(message).filter(isPrime))));
}

async function tally(below: number): Promise<void> {
  const input = await start('filter', below);
  const total$ = input.consume(numbersOf).pipe(
    reduce(
      ({ count, last }, primes) => ({
        count: count + primes.length,
        last: primes.at(-1) ?? last,
      }),
      { count: 0, last: 0 },
    ),
  );
  const { count, last } = await lastValueFrom(total$);
  console.log(`Primes below ${below}: ${count}, the last being ${last} (over ${input.link})`);
}

/** Starts the stage before this one in a process of its own, and returns the channel from it. */
async function start(stage: string, below: number): Promise<Channel> {
  const server = await listen();
  const args = [`--stage=${stage}`, `--port=${server.port}`, `--below=${below}`];
  const exit = once(fork(new URL(import.meta.url), args), 'exit');
  const failure = exit.then(() => Promise.reject(new Error(`The stage ${stage} did not start`)));
  return Promise.race([firstValueFrom(server.channels$), failure]).finally(() => server.close());
}

await runProgram('channel-pipeline', async () => {
  const text = { type: 'string' } as const;
  const { values } = parseArgs({ options: { below: text, stage: text, port: text } });
  const below = integer('--below', values.below ?? '5000000', 3, 2 ** 32);
  if (values.stage === undefined) return tally(below);
  const output = await connect({ port: Number(values.port) });
  try {
    await (values.stage === 'filter' ? filter : numbers)(below, output);
    await output.close();
  } catch (error) {
    // Exiting without a close breaks this stage's channels, so both its neighbours fail too.
    console.error(`${values.stage}: ${(error as Error).message}`);
    process.exit(1);
  }
});
