/** Counts the turns that the engine makes while nothing happens. */
import { setTimeout } from 'node:timers/promises';
import { connected } from './connected.js';

const { ia, evd, a, b, lmr } = await connected({ progress: process.argv[2] });
evd.events$.subscribe();
await Promise.all([a.send(lmr), b.receive(lmr)]);
await setTimeout(300);

let turns = 0;
const progress = ia.device.progress.bind(ia.device);
ia.device.progress = () => {
  turns++;
  return progress();
};
await setTimeout(300);
console.log(turns);
ia.close();
