/** The part of the rds-rxe group that runs inside the lab. It prints its rows as one line of JSON. */
import { compare, type Settings } from '../comparison.js';
import { pathOf, perf, run } from '../programs.js';
import { bothEnds, ourRds } from './rds.js';

const settings: Settings = { pairs: Number(process.argv[2]), cpus: [0, 1] };
const ADDRESS = '192.0.2.1';
const PEER = '/tmp/rds-ping-pong';
const PLAIN = {
  test: 'send-lat',
  style: 'promise',
  size: 64,
  iterations: 5000,
  adapter: 'rxe0',
  link: 'roce',
} as const;

await run(['gcc', '-O2', '-o', PEER, pathOf('../../bench/peers/rds-ping-pong.c')]);
await run(['/usr/sbin/modprobe', 'rds_rdma']);

const figures = { plain: [] as number[], ours: [] as number[], kernel: [] as number[] };
for (let pair = 0; pair < settings.pairs; pair++) {
  figures.plain.push(2 * (await perf(settings, 'p50Micros', PLAIN)));
  figures.ours.push(await ourRds(settings, 'round-trip', ADDRESS, 'roce'));
  figures.kernel.push(await bothEnds(settings, [PEER], [ADDRESS]));
}

const replay =
  ([...values]: number[]) =>
  (): Promise<number> =>
    Promise.resolve(values.shift() ?? NaN);

const rows = await Promise.all(
  [
    { name: 'plain endpoint, promises', values: figures.plain, target: { atMost: 1.5 } },
    { name: "C on the kernel's RDS", values: figures.kernel, target: undefined },
  ].map(({ name, values, target }) =>
    compare(settings.pairs, { name, unit: 'µs', measure: replay(values) }, [
      { figure: '64-byte round trip', target, measure: replay(figures.ours) },
    ]),
  ),
);
console.log(JSON.stringify(rows.flat()));
