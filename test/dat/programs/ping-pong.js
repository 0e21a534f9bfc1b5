/** Bounces a counter between two processes, with pauses around the moment of falling asleep. */
import { fork } from 'node:child_process';
import { fileURLToPath } from 'node:url';
import { firstValueFrom } from 'rxjs';
import { openAdapter } from 'udapl';

const [link, progress, rounds, seed, port] = process.argv.slice(2);
const leads = port === undefined;
const ia = openAdapter('soft', { links: [link], progress });
const pz = ia.createProtectionZone();
const ep = pz.createEndpoint();
const source = new Uint32Array(1);
const sink = new Uint32Array(1);
const from = pz.register(source);
const to = pz.register(sink);

let received = ep.receive(to);
if (leads) {
  const point = ia.listen();
  fork(fileURLToPath(import.meta.url), [link, progress, rounds, seed, `${point.port}`]);
  await (await firstValueFrom(point.requests$)).accept(ep);
} else await ep.connect({ port: Number(port) });

/** A linear congruential generator. The two processes start from different states. */
let state = 2 * Number(seed) + Number(leads);
const random = () => (state = (Math.imul(state, 1664525) + 1013904223) >>> 0) / 2 ** 32;

function pause() {
  const until = performance.now() + random() ** 8 * 0.25;
  while (performance.now() < until);
}

for (let round = 1; round <= Number(rounds); round++) {
  source[0] = round;
  if (leads) await ep.send(from);
  await received;
  if (sink[0] !== round) throw new Error(`Round ${round} brought ${sink[0]}`);
  received = ep.receive(to);
  pause();
  if (!leads) await ep.send(from);
}
await (leads ? ep.closed : ep.disconnect());
if (leads) console.log(sink[0]);
ia.close();
