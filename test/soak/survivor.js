/**
 * The process that must outlive its peers and its workers, and not grow. Each of those opens a
 * control channel to it. It is also rank 0 of a job that lasts as long as it does.
 */
import { setTimeout as sleep } from 'node:timers/promises';
import { listen } from 'udapl/channel';
import { init } from 'udapl/mpi';
import { oneOf } from './bytes.js';
import { converseOverChannel } from './conversation.js';
import { zeroes } from './counts.js';
import { failIfStalled, STALL_MS } from './faults.js';
import { jobVariables } from './meeting.js';
import { Participant } from './participant.js';
import { Rank } from './traffic/mpi.js';
import { countsOf, measure } from './usage.js';
import { DEATHS, runAndEndWorker } from './workers.js';

const JOB_SIZE = 3;

const workerFault = (death) => `worker in the survivor: ${death}`;

/** Also starts `killer`, whose ranks meet this one at `jobAddress`, by default on loopback. */
export async function startSurvivor(settings, killer, jobAddress) {
  const participant = await Participant.open(settings);
  const { adapter } = participant;

  async function servePeer(control) {
    let visits;
    const ask = converseOverChannel(control, {
      admit(addresses) {
        const peer = { gone: control.closed, ping: () => ask('ping') };
        participant.admit(addresses, peer);
        visits = participant.visit(addresses, peer);
      },
      verify: () => visits.verify(),
      progress: () => visits.progress(),
    });
    await control.closed;
    await visits?.ended;
  }

  const sessions = new Set();
  const controlServer = await listen({ adapter, handshakeTimeout: STALL_MS });
  controlServer.channels$.subscribe(async (control) => {
    const session = servePeer(control);
    sessions.add(session);
    await session;
    control.abort();
    sessions.delete(session);
  });
  const peerSettings = {
    ...settings,
    controlServer: { host: controlServer.address, port: controlServer.port },
    addresses: participant.addresses,
  };

  const job = await jobVariables(JOB_SIZE, jobAddress);
  Object.assign(process.env, job, { RANK: 0 });
  const [rank] = await Promise.all([
    init({ adapter }).then(Rank.join),
    killer.start({ ...peerSettings, job }),
  ]);
  const finalized = rank.run();

  let idle = { objects: countsOf(adapter).objects, descriptors: Infinity };
  const faults = zeroes(DEATHS.map(workerFault));
  let workers = 0;

  return {
    totals: { ...participant.totals, mpi: rank.totals },

    /**
     * Runs a worker, and resolves with each fault's count. A round has only one,
     * because the addresses of what it has allocated stay mapped: see docs/node.md.
     */
    async runWorker() {
      const death = DEATHS[workers++ % DEATHS.length];
      await runAndEndWorker(peerSettings, death, oneOf('shm', 'tcp'));
      faults[workerFault(death)]++;
      return faults;
    },

    /** Measures the process, once it has released what its dead peers and its job were using. */
    async measureWhenIdle() {
      await failIfStalled(Promise.all(sessions), 'The death of a peer went unnoticed');
      const deadline = performance.now() + STALL_MS;
      const isBusy = () => Object.entries(countsOf(adapter)).some(([name, n]) => n > idle[name]);
      do await sleep(100);
      while (isBusy() && performance.now() < deadline);
      idle = countsOf(adapter);
      return measure(adapter);
    },

    async close() {
      await Promise.all([killer.finish(), finalized]);
      controlServer.close();
      await participant.close();
    },
  };
}
