/** One of three processes that send each other numbered messages, and cut their own links. */
import { once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { createSocket, info } from 'udapl/rds';
import { breakEndpoint } from 'udapl/testing';
import { range, until } from '../../helpers.js';
import { seeded } from '../../provider/soft/iwarp/fixtures.js';
import { links, pattern, socketInfo } from './helpers.js';

const { address, links: kinds, count, cuts: wanted, seed } = JSON.parse(process.argv[2]);
const next = seeded(seed);
const SIZES = [4096, 4097, 20_000, 70_000];
const FILLING = pattern(Math.max(...SIZES));

// Small buffers keep the sends, and so the cuts, in step with the traffic, and bring congestion.
const socket = createSocket({
  servicePort: 0,
  adapter: 'soft',
  adapterOptions: { links: kinds },
  sendBufferSize: 32_768,
  receiveBufferSize: 32_768,
});
process.send(await socket.bind({ address }));
const [everyone] = await once(process, 'message');
const peers = everyone.filter((peer) => peer.address !== address);

const counts = [0, 0];
const faults = [];
function check({ data, address }) {
  const from = peers.findIndex((peer) => peer.address === address);
  const number = data.readUInt32BE(0);
  const size = data.readUInt32BE(4);
  const isWhole = data.subarray(8).equals(FILLING.subarray(8, size));
  if (number !== counts[from] || !isWhole) faults.push({ number, due: counts[from], isWhole });
  counts[from]++;
}

/** The consumer's pauses make some cuts meet a congested port. */
async function consume(pauses) {
  for await (const message of socket) {
    check(message);
    if (pauses(500) === 0) await sleep(5);
  }
}
void consume(seeded(seed + 100));

let cuts = 0;
const spacing = Math.floor(count / wanted);
const cutAt = new Set(range(wanted).map((index) => index * spacing + 1 + next(spacing - 1)));
for (let number = 0; number < count; number++) {
  for (const peer of peers) {
    const data = Buffer.from(FILLING.subarray(0, next(100) ? 8 + next(200) : SIZES[next(4)]));
    data.writeUInt32BE(number, 0);
    data.writeUInt32BE(data.length, 4);
    await socket.send(data, peer);
  }
  if (!cutAt.has(number)) continue;
  const choice = next(2);
  let live;
  if ((live = links()).length === 0) await until(() => (live = links()).length > 0);
  breakEndpoint(live[choice % live.length]);
  cuts++;
}
await socket.flush();
process.send('flushed');

await once(process, 'message');
await until(() => socketInfo(socket).receiveBuffered === 0);
process.send({ ...info().counters, counts, cuts, faults: faults.slice(0, 5) });
// With its socket closed, the process must end by itself.
socket.close();
process.disconnect();
