/** The part of the rds-rxe group that runs inside the lab. It prints its rows as one line of JSON. */
import { type ChildProcess, spawn } from 'node:child_process';
import { once } from 'node:events';
import { compare, type Settings } from '../comparison.js';
import type { Round } from '../peers/rds-round-trip.js';
import { pathOf, run } from '../programs.js';
import { bothEnds } from './rds.js';

const settings: Settings = { pairs: Number(process.argv[2]), cpus: [0, 1] };
const ADDRESS = '192.0.2.1';
const KERNEL_PEER = '/tmp/rds-ping-pong';
const WARM_UP_MS = { first: 4000, later: 700 };

const [client, server] = ['client', 'server'].map((role, index) => {
  const command = [process.execPath, pathOf('peers/rds-round-trip.js'), role, ADDRESS];
  return spawn('taskset', ['-c', `${settings.cpus[index]}`, ...command], {
    stdio: ['ignore', 'inherit', 'inherit', 'ipc'],
  }).on('exit', (status) => status && process.exit(status));
});
await run(['gcc', '-O2', '-o', KERNEL_PEER, pathOf('../../bench/peers/rds-ping-pong.c')]);
await run(['/usr/sbin/modprobe', 'rds_rdma']);

async function ask(end: ChildProcess, round: Round): Promise<number> {
  end.send(round);
  const [{ micros }] = (await once(end, 'message')) as [{ micros: number }];
  return micros;
}

const figures: Record<Round['over'] | 'kernel', number[]> = { endpoint: [], rds: [], kernel: [] };
let port = 7000;
for (let pair = 0; pair < settings.pairs; pair++) {
  for (const over of ['endpoint', 'rds'] as const) {
    const round = { over, port: port++, warmUpMs: WARM_UP_MS[pair === 0 ? 'first' : 'later'] };
    await ask(server, round);
    figures[over].push(await ask(client, round));
  }
  figures.kernel.push(await bothEnds(settings, [KERNEL_PEER], [ADDRESS]));
}
for (const end of [client, server]) end.kill();

const replay =
  ([...values]: number[]) =>
  (): Promise<number> =>
    Promise.resolve(values.shift() ?? NaN);

const rows = await Promise.all(
  [
    { name: 'plain endpoint, promises', values: figures.endpoint, target: { atMost: 1.5 } },
    { name: "C on the kernel's RDS", values: figures.kernel, target: undefined },
  ].map(({ name, values, target }) =>
    compare(settings.pairs, { name, unit: 'µs', measure: replay(values) }, [
      { figure: '64-byte round trip', target, measure: replay(figures.rds) },
    ]),
  ),
);
console.log(JSON.stringify(rows.flat()));
