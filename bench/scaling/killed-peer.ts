/**
 * Kills a peer in mid-transfer, and prints the milliseconds until all our work has been flushed.
 */
import { fork } from 'node:child_process';
import { performance } from 'node:perf_hooks';
import { firstValueFrom } from 'rxjs';
import { openAdapter } from '../../dat/index.js';

const SIZE = 1 << 20;
const MESSAGES_BEFORE_KILL = 100;

const adapter = openAdapter('soft');
const zone = adapter.createProtectionZone();
const memory = zone.allocate(SIZE);
const endpoint = zone.createEndpoint();
const port = process.argv.at(2);

if (port !== undefined) {
  await endpoint.connect({ port: Number(port) });
  for (;;) await endpoint.send(memory);
}

const listener = adapter.listen();
const peer = fork(new URL(import.meta.url), [`${listener.port}`]);
await (await firstValueFrom(listener.requests$)).accept(endpoint);
for (let count = 0; count < MESSAGES_BEFORE_KILL; count++) await endpoint.receive(memory);
const work = Array.from({ length: MESSAGES_BEFORE_KILL }, () => endpoint.receive(memory));
const killed = performance.now();
peer.kill('SIGKILL');
await Promise.allSettled([endpoint.send(memory), ...work]);
if ((await endpoint.closed) !== 'broken') throw new Error('The connection did not break');
console.log(performance.now() - killed);
adapter.close();
