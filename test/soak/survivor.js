/**
 * The process that must outlive its peers, and not grow. Each peer opens a control channel to it.
 */
import { setTimeout as sleep } from 'node:timers/promises';
import { listen } from 'udapl/channel';
import { failIfStalled, ignoreLoss, STALL_MS } from './faults.js';
import { Participant } from './participant.js';
import { countsOf, measure } from './usage.js';

const SIGNAL = new Uint8Array(0);

export async function startSurvivor(settings) {
  const participant = await Participant.open(settings);
  const { adapter } = participant;

  async function servePeer(control) {
    const addresses = JSON.parse(Buffer.from((await control.receive()).data));
    participant.admit(addresses, control.closed);
    const signal = () => control.send(SIGNAL).catch(ignoreLoss);
    signal();
    await participant.visit(addresses, control.closed, signal);
  }

  const sessions = new Set();
  const controlServer = await listen({ adapter, handshakeTimeout: STALL_MS });
  controlServer.channels$.subscribe(async (control) => {
    const session = servePeer(control).catch(ignoreLoss);
    sessions.add(session);
    await session;
    control.abort();
    sessions.delete(session);
  });
  let idle = { objects: countsOf(adapter).objects, descriptors: Infinity };

  return {
    totals: participant.totals,
    /** The settings and addresses that each peer is started with. */
    peerSettings: {
      ...settings,
      controlServer: { host: controlServer.address, port: controlServer.port },
      addresses: participant.addresses,
    },

    /** Measures the process, once it has released what its dead peers were using. */
    async measureWhenIdle() {
      await failIfStalled(Promise.all(sessions), 'The death of a peer went unnoticed');
      const deadline = performance.now() + STALL_MS;
      const isBusy = () => Object.entries(countsOf(adapter)).some(([name, n]) => n > idle[name]);
      do await sleep(100);
      while (isBusy() && performance.now() < deadline);
      idle = countsOf(adapter);
      return measure(adapter);
    },

    close() {
      controlServer.close();
      participant.close();
    },
  };
}
