/**
 * A process or a worker thread that exchanges traffic with the survivor until its parent ends it.
 * Any other end is a fault. A process may also be a rank of a short job.
 */
import { isMainThread, parentPort } from 'node:worker_threads';
import { connect } from 'udapl/channel';
import { converseOverChannel, converseOverPort } from './conversation.js';
import { STALL_MS } from './faults.js';
import { Participant } from './participant.js';
import { dieBy, runAndEndWorker } from './workers.js';

if (isMainThread) process.on('disconnect', () => process.exit(1));

const { jobLink, ...settings } = JSON.parse(process.argv[2]);
const { adapter, address, addresses, controlServer } = settings;
const participant = await Participant.open(settings);
/** The survivor is alive whenever something fails. */
const survivor = { gone: new Promise(() => {}), ping: async () => {} };
participant.admit(addresses, survivor);

/** Returns a function that puts a question to the visits of both directions. */
async function startTraffic() {
  // The survivor detects this peer's death by the end of this channel.
  const control = await connect({
    adapter: participant.adapter,
    ...controlServer,
    timeout: STALL_MS,
  });
  control.closed.then((reason) => {
    throw new Error(`The control channel has ended as ${reason}`, { cause: control.error });
  });
  const ask = converseOverChannel(control, { ping() {} });
  await ask('admit', participant.addresses);
  const visits = participant.visit(addresses, survivor);
  return (question) => Promise.all([visits[question](), ask(question)]);
}

async function startJob() {
  const { init, RankFailedError } = await import('udapl/mpi');
  const { Rank } = await import('./traffic/mpi.js');
  const rank = await Rank.join(
    await init({ adapter, adapterOptions: { address, links: [jobLink] } }),
  );
  rank.run().catch((error) => {
    if (!(error instanceof RankFailedError)) throw error;
    askParent('jobFailed', { rank: error.rank, message: error.message });
  });
  return rank;
}

// If a stopped process blocks the survivor's thread, our visits stall, and we exit. Continuing that
// process then lets the survivor report it.
let stoppedPid;
process.on('exit', () => stoppedPid && process.kill(stoppedPid, 'SIGCONT'));

const traffic = startTraffic();
const job = jobLink && startJob();
const askParent = converseOverPort(isMainThread ? process : parentPort, {
  start() {},
  guard: (pid) => void (stoppedPid = pid),
  verify: async () => void (await (await traffic)('verify')),
  async verifyJob() {
    const rank = await job;
    rank.work();
    await rank.verify();
  },
  progress: async () => void (await (await traffic)('progress')),
  runAndEndWorker: (death) => runAndEndWorker(settings, death, process.env.UDAPL_LINKS),
  dieBy,
});
