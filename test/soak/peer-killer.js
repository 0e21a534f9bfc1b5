/** Starts the survivor's peers and the other ranks of its job, and injects their faults. */
import { setTimeout as sleep } from 'node:timers/promises';
import { oneOf, upTo } from './bytes.js';
import { Child } from './child.js';
import { zeroes } from './counts.js';
import { failIfStalled } from './faults.js';
import { jobVariables } from './meeting.js';
import { DEATHS } from './workers.js';

const MAX_LIFE_MS = 1000;
const MAX_EARLY_LIFE_MS = 100;
const MAX_STOP_MS = 3000;
/** The software device's links for ranks 1 and 2, with which the survivor's job uses both. */
const RANK_LINKS = ['shm,tcp', 'tcp'];

const Fault = {
  early: 'peer killed while it sets up',
  killed: 'peer killed',
  continued: 'peer stopped and continued',
  killedStopped: 'peer stopped and killed',
  rankContinued: 'lasting rank stopped and continued',
  rankKilled: 'short job failed by a killed rank',
};
const workerFault = (death) => `worker in a peer: ${death}`;

export class PeerKiller {
  #faults = zeroes([...Object.values(Fault), ...DEATHS.map(workerFault)]);
  #pairs = 0;
  #roundMs = 0;
  #links;
  #settings;
  #ranks;

  /** Each peer of a pair uses one of these links of the software device. */
  constructor(links = ['shm', 'tcp']) {
    this.#links = links;
  }

  /** Starts the other ranks of the survivor's job. Resolves once they have all met. */
  async start({ job, ...settings }) {
    this.#settings = settings;
    this.#ranks = RANK_LINKS.map(
      (links, index) =>
        new Child('rank.js', settings, { ...job, RANK: index + 1, UDAPL_LINKS: links }),
    );
    await Promise.all(this.#ranks.map((rank) => rank.ask('start')));
  }

  /** Runs pairs of peers for this long. Once none is left, resolves with each fault's count. */
  async runRound(milliseconds) {
    this.#roundMs = milliseconds;
    const end = performance.now() + milliseconds;
    await this.#ranks[0].ask('work');
    const resting = Promise.all([this.#ranks[0].ask('verify'), sleep(milliseconds)]).then(() =>
      this.#ranks[0].ask('rest'),
    );
    do await this.#runPair(this.#pairs++ % 3);
    while (performance.now() < end);
    await resting;
    return this.#faults;
  }

  /** Resolves once the survivor's job has finalized, and its other ranks have ended well. */
  async finish() {
    for (const rank of this.#ranks) rank.expectedEnd = 0;
    await this.#ranks[0].ask('finish');
    await failIfStalled(Promise.all(this.#ranks.map(({ ended }) => ended)), 'A rank has not ended');
  }

  /**
   * Runs two peers, which are also the ranks of a short job, and kills the victim and then the
   * witness. Before that, turn 0 stops a lasting rank, turn 1 stops the victim and continues it,
   * and turn 2 stops the victim for good.
   */
  async #runPair(turn) {
    const { pair, jobFailure } = await this.#startPair();
    const [victim, witness] = oneOf(pair, pair.toReversed());
    const others = Promise.all([
      this.#endWorkerIn(witness, DEATHS[turn]),
      turn !== 0 && this.#killEarly(),
    ]);
    await Promise.all(pair.map((peer) => peer.ask('verify')));
    await Promise.all([...pair.map((peer) => peer.ask('verifyJob')), this.#pause(MAX_LIFE_MS)]);
    if (turn === 0) await this.#stopRank(witness);
    else await this.#stop(victim, witness);
    if (turn === 1) {
      victim.continue();
      await Promise.all([victim.ask('verify'), victim.ask('verifyJob')]);
      this.#faults[Fault.continued]++;
    }

    const rank = pair.indexOf(victim);
    witness.expectedError = `The job has failed: rank ${rank} `;
    await victim.kill();
    this.#faults[turn === 2 ? Fault.killedStopped : Fault.killed]++;
    const failure = await failIfStalled(jobFailure, 'The death of a rank went unnoticed');
    if (failure.rank !== rank) throw new Error(`Rank ${rank} was killed, but: ${failure.message}`);
    this.#faults[Fault.rankKilled]++;

    await others;
    await witness.ask('progress');
    await witness.kill();
    this.#faults[Fault.killed]++;
  }

  /** `jobFailure` resolves with the error that one rank reports once the other has been killed. */
  async #startPair() {
    const job = await jobVariables(2);
    const settings = { ...this.#settings, jobLink: oneOf(...this.#links) };
    let report;
    const jobFailure = new Promise((resolve) => (report = resolve));
    const jobFailed = (failure) => {
      if (pair.some(({ expectedEnd }) => expectedEnd)) return report(failure);
      throw new Error(`No rank was killed, but: ${failure.message}`);
    };
    const pair = this.#links.map(
      (link, RANK) =>
        new Child('peer.js', settings, { ...job, RANK, UDAPL_LINKS: link }, { jobFailed }),
    );
    return { pair, jobFailure };
  }

  async #killEarly() {
    const peer = new Child('peer.js', this.#settings, { UDAPL_LINKS: oneOf(...this.#links) });
    await peer.ask('start');
    await sleep(upTo(MAX_EARLY_LIFE_MS));
    await peer.kill();
    this.#faults[Fault.early]++;
  }

  async #endWorkerIn(peer, death) {
    await peer.ask('runAndEndWorker', death);
    this.#faults[workerFault(death)]++;
  }

  /** Resolves, with `victim` still stopped, once the survivor's traffic with `witness` has gone on. */
  async #stop(victim, witness) {
    await witness.ask('guard', victim.pid);
    await victim.stop();
    await this.#pause(MAX_STOP_MS);
    await witness.ask('progress');
    await witness.ask('guard', undefined);
  }

  async #stopRank(witness) {
    const victim = oneOf(...this.#ranks);
    await this.#ranks[0].ask('work');
    await this.#stop(victim, witness);
    victim.continue();
    await this.#ranks[0].ask('verify');
    await this.#ranks[0].ask('rest');
    this.#faults[Fault.rankContinued]++;
  }

  #pause(maxMs) {
    return sleep(Math.random() * Math.min(maxMs, this.#roundMs / 10));
  }
}
