/** `npm run bench -- [group...] [--json FILE]`: each of our figures beside its peer's. */
import { existsSync } from 'node:fs';
import { writeFile } from 'node:fs/promises';
import { cpus as processors } from 'node:os';
import { delimiter, resolve } from 'node:path';
import { Argument, Command, InvalidArgumentError } from 'commander';
import { integerBetween, printTable } from '../cli/terminal.js';
import { type Group, isMet, type Row, type Settings } from './comparison.js';
import { mpi } from './groups/mpi.js';
import { net } from './groups/net.js';
import { nullDevice } from './groups/null-device.js';
import { rxe } from './groups/rxe.js';
import { ucxShm, ucxTcp } from './groups/ucx.js';

const GROUPS: readonly Group[] = [net, ucxShm, ucxTcp, mpi, nullDevice, rxe];
const MIN_PAIRS = 5;

type Outcome =
  | { readonly status: 'ran'; readonly rows: (Row & { readonly met: boolean })[] }
  | { readonly status: 'not-run' | 'failed'; readonly reason: string };

function isInstalled(evidence: string): boolean {
  const folders = [...(process.env.PATH ?? '').split(delimiter), '/usr/sbin'];
  return folders.some((folder) => existsSync(resolve(folder, evidence)));
}

async function attempt(group: Group, settings: Settings): Promise<Outcome> {
  const missing = Object.entries({ 'util-linux': 'taskset', ...group.needs })
    .filter(([, evidence]) => !isInstalled(evidence))
    .map(([name]) => name);
  if (missing.length > 0) {
    return { status: 'not-run', reason: `run: apt-get install ${missing.join(' ')}` };
  }
  try {
    const rows = await group.run(settings);
    return { status: 'ran', rows: rows.map((row) => ({ ...row, met: isMet(row) })) };
  } catch (error) {
    return { status: 'failed', reason: (error as Error).message };
  }
}

const figure = (value: number): string =>
  value.toLocaleString('en', { maximumSignificantDigits: 3 });

function print(outcome: Outcome): void {
  if (outcome.status !== 'ran') {
    console.log(`${outcome.status === 'failed' ? 'Failed' : 'Not run'}; ${outcome.reason}`);
    return;
  }
  printTable(
    ['Figure', 'Unit', 'Ours', 'Peer', 'Ratio', 'Target', 'Result'],
    outcome.rows.map(({ peer, ratio, target, ...row }) => [
      ...[row.figure, row.unit, figure(row.ours)],
      peer === undefined ? '' : `${figure(peer.value)} ${peer.name}`,
      ratio === undefined ? '' : figure(ratio),
      'atMost' in target ? `≤ ${figure(target.atMost)}` : `≥ ${figure(target.atLeast)}`,
      row.met ? 'met' : 'MISSED',
    ]),
  );
}

function parseCpus(text: string): Settings['cpus'] {
  if (!/^\d+,\d+$/.test(text)) throw new InvalidArgumentError('Give two processors, such as 0,1.');
  return text.split(',').map(Number) as [number, number];
}

await new Command('npm run bench --')
  .addArgument(
    new Argument('[group...]', 'by default, all').choices(GROUPS.map(({ name }) => name)),
  )
  .option('--json <file>', 'also write the results to this file')
  .option('--pairs <n>', 'measurements of each figure', integerBetween(MIN_PAIRS, 1000), MIN_PAIRS)
  .option('--cpus <a,b>', 'the processors of the client and of the server', parseCpus, [0, 1])
  .action(async (names: string[], { json, ...settings }: Settings & { json?: string }) => {
    const machine = { node: process.version, processor: processors().at(0)?.model };
    const groups = [];
    for (const group of GROUPS.filter(({ name }) => names.length === 0 || names.includes(name))) {
      console.log(`\n${group.name}: ${group.title}`);
      const outcome = await attempt(group, settings);
      print(outcome);
      if (outcome.status === 'failed') process.exitCode = 1;
      groups.push({ name: group.name, title: group.title, ...outcome });
      if (json === undefined) continue;
      const report = JSON.stringify({ ...machine, ...settings, groups }, undefined, 2);
      await writeFile(resolve(process.env.INIT_CWD ?? '', json), `${report}\n`);
    }
  })
  .parseAsync();
