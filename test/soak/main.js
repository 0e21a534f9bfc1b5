/** `npm run soak`, which docs/soak.md describes. */
import { randomInt } from 'node:crypto';
import { Command, InvalidArgumentError } from 'commander';
import { integerBetween, printTable } from '../../dist/cli/terminal.js';
import { inLab, labAddress, runRoundRemotely, soakInLab } from './lab.js';
import { runRound } from './peer-killer.js';
import { startSurvivor } from './survivor.js';
import { describeUsage, growthOf } from './usage.js';

function percentage(text) {
  if (/^\d+(\.\d+)?$/.test(text) && Number(text) <= 20) return Number(text);
  throw new InvalidArgumentError('It must be a number from 0 to 20.');
}

/**
 * An address that nobody else listens on, so that a reconnect to a killed peer's port reaches no
 * stranger.
 */
const privateLoopback = () => `127.${randomInt(1, 255)}.${randomInt(256)}.${randomInt(1, 255)}`;

async function soak({ adapter, duration, loss }) {
  const local = adapter === 'soft' ? privateLoopback() : undefined;
  const twoHosts = loss !== undefined;
  const address = twoHosts ? labAddress(adapter, 1) : local;
  const survivor = await startSurvivor({ adapter, address, lossy: loss > 0 });
  const rounds = Math.min(Math.max(Math.floor(duration / 30), 3), 10);
  const end = performance.now() + duration * 1000;
  const usages = [];
  let kills = 0;
  for (let round = 0; round < rounds; round++) {
    const share = Math.max(end - performance.now(), 0) / (rounds - round);
    kills += await (twoHosts ? runRoundRemotely : runRound)(survivor.peerSettings, share);
    usages.push(await survivor.measureWhenIdle());
    console.log(
      `Round ${round + 1} of ${rounds}: ${kills} killed, ${describeUsage(usages.at(-1))}`,
    );
  }
  survivor.close();

  printTable(
    ['Traffic', 'Visits', 'Interrupted', 'Bytes checked'],
    Object.entries(survivor.totals).map(([kind, totals]) => [
      kind,
      ...Object.values(totals).map((count) => count.toLocaleString('en')),
    ]),
  );
  const growth = growthOf(usages.at(-1), usages.slice(0, Math.ceil(rounds * 0.4)));
  console.log(growth.length === 0 ? 'Nothing has grown' : growth.join('\n'));
  return growth.length === 0 ? 0 : 1;
}

const program = new Command('npm run soak --')
  .option('--duration <seconds>', 'how long to run', integerBetween(1, 10_000_000), 600)
  .option('--adapter <name>', 'the adapter to use (default: soft, or rxe0 in the lab)')
  .option('--loss <percent>', "run between the lab's hosts, which drop packets", percentage)
  .parse();
const { duration, loss, adapter = loss === undefined ? 'soft' : 'rxe0' } = program.opts();
const run = loss === undefined || inLab ? soak : soakInLab;
process.exitCode = await run({ adapter, duration, loss });
