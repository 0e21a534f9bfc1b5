/** The process that must outlive its peers, and not grow. It plays host to each of them. */
import { setTimeout as sleep } from 'node:timers/promises';
import { listen } from 'udapl/channel';
import { ignoreLoss, inTime, PATIENCE_MS } from './faults.js';
import { Station } from './station.js';
import { countsOf, measure } from './usage.js';

const SIGNAL = new Uint8Array(0);

export async function startSurvivor(settings) {
  const station = await Station.open(settings);
  const { adapter } = station;

  async function entertain(line) {
    const addresses = JSON.parse(Buffer.from((await line.receive()).data));
    station.admit(addresses, line.closed);
    const signal = () => line.send(SIGNAL).catch(ignoreLoss);
    signal();
    await station.visit(addresses, line.closed, signal);
  }

  const guests = new Set();
  const lobby = await listen({ adapter, handshakeTimeout: PATIENCE_MS });
  lobby.channels$.subscribe(async (line) => {
    const stay = entertain(line).catch(ignoreLoss);
    guests.add(stay);
    await stay;
    line.abort();
    guests.delete(stay);
  });
  let idle = { objects: countsOf(adapter).objects, descriptors: Infinity };

  return {
    totals: station.totals,
    /** What a peer needs to know. */
    invitation: {
      ...settings,
      lobby: { host: lobby.address, port: lobby.port },
      addresses: station.addresses,
    },

    /** Measures the process, once it has had time to notice that its peers have all gone. */
    async rest() {
      await inTime(Promise.all(guests), 'The death of a peer went unnoticed');
      const deadline = performance.now() + PATIENCE_MS;
      const isBusy = () => Object.entries(countsOf(adapter)).some(([name, n]) => n > idle[name]);
      do await sleep(100);
      while (isBusy() && performance.now() < deadline);
      idle = countsOf(adapter);
      return measure(adapter);
    },

    close() {
      lobby.close();
      station.close();
    },
  };
}
