/** `npm run soak`, which docs/soak.md describes. */
import { Command, InvalidArgumentError } from 'commander';
import { integerBetween } from '../../dist/cli/terminal.js';
import { hostAddress, inLab, labAddress, remoteKiller, soakInLab } from './lab.js';
import { privateLoopback } from './meeting.js';
import { PeerKiller } from './peer-killer.js';
import { startSurvivor } from './survivor.js';
import { omissionsOf, printTotals } from './totals.js';
import { describeUsage, growthOf } from './usage.js';

/** A fault waits for whole visits to succeed, so long visits would make faults rare. */
const MAX_VISIT_MS = 1000;

function percentage(text) {
  if (/^\d+(\.\d+)?$/.test(text) && Number(text) <= 20) return Number(text);
  throw new InvalidArgumentError('It must be a number from 0 to 20.');
}

function start({ adapter, duration, loss }, killer) {
  const common = { adapter, lossy: loss > 0, visitMs: Math.min(duration * 20, MAX_VISIT_MS) };
  if (loss === undefined) {
    const address = adapter === 'soft' ? privateLoopback() : undefined;
    return startSurvivor({ ...common, address }, killer);
  }
  return startSurvivor({ ...common, address: labAddress(adapter, 1) }, killer, hostAddress(1));
}

async function soak({ adapter, duration, loss }) {
  const killer = loss === undefined ? new PeerKiller() : remoteKiller;
  const survivor = await start({ adapter, duration, loss }, killer);
  const rounds = Math.min(Math.max(Math.floor(duration / 30), 3), 10);
  const end = performance.now() + duration * 1000;
  const usages = [];
  const faults = {};
  for (let round = 0; round < rounds; round++) {
    const share = Math.max(end - performance.now(), 0) / (rounds - round);
    const counts = await Promise.all([killer.runRound(share), survivor.runWorker()]);
    Object.assign(faults, ...counts);
    usages.push(await survivor.measureWhenIdle());
    console.log(`Round ${round + 1} of ${rounds}: ${describeUsage(usages.at(-1))}`);
  }
  await survivor.close();

  printTotals(survivor.totals, faults);
  const growth = growthOf(usages.at(-1), usages.slice(0, Math.ceil(rounds * 0.4)));
  const failures = [...omissionsOf(survivor.totals, faults), ...growth];
  console.log(failures.length === 0 ? 'Nothing has grown' : failures.join('\n'));
  return failures.length === 0 ? 0 : 1;
}

const program = new Command('npm run soak --')
  .option('--duration <seconds>', 'how long to run', integerBetween(1, 10_000_000), 600)
  .option('--adapter <name>', 'the adapter to use (default: soft, or rxe0 in the lab)')
  .option('--loss <percent>', "run between the lab's hosts, which drop packets", percentage)
  .parse();
const { duration, loss, adapter = loss === undefined ? 'soft' : 'rxe0' } = program.opts();
const run = loss === undefined || inLab ? soak : soakInLab;
process.exitCode = await run({ adapter, duration, loss });
