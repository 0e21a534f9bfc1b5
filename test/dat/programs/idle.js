/** Prints, for each progress mode, how often the engine polls a device while nothing happens. */
import { setTimeout } from 'node:timers/promises';
import { variant, wrap } from '../../testing/variants.js';
import { connected } from './connected.js';

let polls = 0;
variant('counting', (device) =>
  wrap(device, 'progress', (progress) => () => {
    polls++;
    return progress();
  }),
);

const counts = {};
for (const [progress, milliseconds] of Object.entries({
  adaptive: 300,
  interrupt: 300,
  busy: 20,
})) {
  const { ia, evd, a, b, lmr } = await connected({ progress }, 'counting');
  evd.events$.subscribe();
  await Promise.all([a.send(lmr), b.receive(lmr)]);
  await setTimeout(milliseconds);
  polls = 0;
  await setTimeout(milliseconds);
  counts[progress] = polls;
  ia.close();
}
console.log(JSON.stringify(counts));
