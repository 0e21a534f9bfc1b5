/** `npm run bench -- [group...] [--json FILE] [--docs]`: each of our figures beside its peer's. */
import { writeFile } from 'node:fs/promises';
import { cpus as processors } from 'node:os';
import { resolve } from 'node:path';
import { Argument, Command } from 'commander';
import { integerBetween, parseCpus } from '../cli/terminal.js';
import { type Group, isMet, type Row, type Settings } from './comparison.js';
import { GROUPS } from './groups/index.js';
import { printRows, saveChart, updateDocs } from './report.js';
import { installCommands, isPresent } from './requirements.js';

const MIN_PAIRS = 5;

interface Flags extends Settings {
  readonly json?: string;
  readonly docs?: boolean;
}

type Outcome =
  | { readonly status: 'ran'; readonly rows: (Row & { readonly met: boolean })[] }
  | { readonly status: 'not-run' | 'failed'; readonly reason: string };

async function attempt(group: Group, settings: Settings, docs: boolean): Promise<Outcome> {
  const { needs, extras = [], optionalExtras = [] } = group;
  const required = docs ? [...extras, ...optionalExtras] : extras;
  const commands = installCommands({ 'util-linux': 'taskset', ...needs }, required);
  if (commands.length > 0) return { status: 'not-run', reason: `run: ${commands.join(' && ')}` };
  for (const { name, install } of optionalExtras.filter((extra) => !isPresent(extra))) {
    console.log(`Without ${name}, which may be the faster peer; run: ${install}`);
  }
  try {
    const rows = await group.run(settings);
    return { status: 'ran', rows: rows.map((row) => ({ ...row, met: isMet(row) })) };
  } catch (error) {
    return { status: 'failed', reason: (error as Error).message };
  }
}

async function show(group: Group, outcome: Outcome, docs: boolean): Promise<void> {
  if (outcome.status !== 'ran') {
    console.log(`${outcome.status === 'failed' ? 'Failed' : 'Not run'}; ${outcome.reason}`);
    return;
  }
  printRows(outcome.rows);
  const chart = await saveChart(group, outcome.rows, docs ? 'docs/charts' : 'bench/charts');
  if (chart !== undefined) console.log(`Chart: ${chart}`);
  if (docs) await updateDocs(group, outcome.rows, chart !== undefined);
}

await new Command('npm run bench --')
  .addArgument(
    new Argument('[group...]', 'by default, all').choices(GROUPS.map(({ name }) => name)),
  )
  .option('--json <file>', 'also write the results to this file')
  .option('--docs', 'put the tables and charts in docs/performance.md')
  .option('--pairs <n>', 'measurements of each figure', integerBetween(MIN_PAIRS, 1000), MIN_PAIRS)
  .option('--cpus <a,b>', 'the processors of the client and of the server', parseCpus, [0, 1])
  .action(async (names: string[], { json, docs, ...settings }: Flags) => {
    const machine = { node: process.version, processor: processors().at(0)?.model };
    const groups = [];
    for (const group of GROUPS.filter(({ name }) => names.length === 0 || names.includes(name))) {
      console.log(`\n${group.name}: ${group.title}`);
      const outcome = await attempt(group, settings, docs === true);
      await show(group, outcome, docs === true);
      if (outcome.status === 'failed') process.exitCode = 1;
      groups.push({ name: group.name, title: group.title, ...outcome });
      if (json === undefined) continue;
      const report = JSON.stringify({ ...machine, ...settings, groups }, undefined, 2);
      await writeFile(resolve(process.env.INIT_CWD ?? '', json), `${report}\n`);
    }
  })
  .parseAsync();
