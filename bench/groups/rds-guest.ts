/**
 * The part of the rds-rxe group that runs inside the lab. It prints its rows as one line of JSON.
 */
import { type ChildProcess, spawn } from 'node:child_process';
import { once } from 'node:events';
import { rowOf, type Settings } from '../comparison.js';
import type { Round } from '../peers/rds-round-trip.js';
import { bothEnds, pathOf, run } from '../programs.js';

const settings: Settings = { pairs: Number(process.argv[2]), cpus: [0, 1] };
const ADDRESS = '192.0.2.1';
const KERNEL_PEER = '/tmp/rds-ping-pong';
const WARM_UP_MS = { first: 5000, later: 2000 };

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

let port = 7000;

async function roundTrip(over: Round['over'], warmUpMs: number): Promise<number> {
  const round = { over, port: port++, warmUpMs };
  await ask(server, round);
  return ask(client, round);
}

// The JIT is slow on an emulated processor, and each new connection deoptimizes some code.
for (const over of ['endpoint', 'rds', 'endpoint', 'rds'] as const) {
  await roundTrip(over, WARM_UP_MS.first);
}
const endpoint: number[] = [];
const rds: number[] = [];
const kernel: number[] = [];
for (let pair = 0; pair < settings.pairs; pair++) {
  endpoint.push(await roundTrip('endpoint', WARM_UP_MS.later));
  rds.push(await roundTrip('rds', WARM_UP_MS.later));
  kernel.push(await bothEnds(settings, [KERNEL_PEER], [ADDRESS]));
}
for (const end of [client, server]) end.kill();

const figure = '64-byte round trip';
const unit = 'µs';
const target = { atMost: 1.5 };
const rows = [
  rowOf({ figure, target }, rds, { name: 'plain endpoint, promises', unit }, endpoint),
  rowOf({ figure }, rds, { name: "C on the kernel's RDS", unit }, kernel),
];
console.log(JSON.stringify(rows));
