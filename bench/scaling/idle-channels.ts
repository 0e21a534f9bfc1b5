/** Prints the KiB that each end of a channel holds, once it has carried traffic and gone idle. */
import { setTimeout as delay } from 'node:timers/promises';
import { firstValueFrom } from 'rxjs';
import { type Channel, connect, listen } from '../../protocols/channel/index.js';
import { usedKibibytes } from './used-memory.js';

const CHANNELS = 200;
const IDLE_MS = 6000;
/** What each end sends: enough eager messages to pass through every buffer, and then large ones. */
const TRAFFIC = [
  { size: 64, count: 500 },
  { size: 16_000, count: 40 },
  { size: 20_000, count: 4 },
  { size: 2 ** 20, count: 1 },
];

const server = await listen({ adapter: 'soft' });

async function openPair(): Promise<Channel[]> {
  const { port } = server;
  const ends = await Promise.all([
    connect({ adapter: 'soft', port }),
    firstValueFrom(server.channels$),
  ]);
  if (ends[0].link !== process.env.UDAPL_LINKS) throw new Error(`It ran over ${ends[0].link}`);
  return ends;
}

async function send(channel: Channel, message: Uint8Array, count: number): Promise<void> {
  for (let i = 0; i < count; i++) await channel.send(message);
}

async function receive(channel: Channel, size: number, count: number): Promise<void> {
  for (let i = 0; i < count; i++) {
    const { data } = await channel.receive();
    if (data.length !== size) throw new Error(`${data.length} bytes came, not ${size}`);
  }
}

// Keep the one-off cost of opening the adapter out of the measurement.
const first = await openPair();
const before = usedKibibytes();
const ends: Channel[] = [];
while (ends.length < 2 * CHANNELS) ends.push(...(await openPair()));
for (const { size, count } of TRAFFIC) {
  const message = new Uint8Array(size).fill(1);
  await Promise.all(ends.flatMap((end) => [send(end, message, count), receive(end, size, count)]));
}
for (const end of ends) end.messages$.subscribe();
await delay(IDLE_MS);
// V8 frees the memory of collected buffers in the background, and the next collection waits for it.
globalThis.gc?.();
console.log((usedKibibytes() - before) / ends.length);
await Promise.all([...first, ...ends].map((end) => end.close()));
server.close();
