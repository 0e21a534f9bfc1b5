/** Shows a group's results: in the terminal, as a chart, and in the manual. */
import { mkdir, readFile, writeFile } from 'node:fs/promises';
import { format } from 'prettier';
import { printTable } from '../cli/terminal.js';
import { drawChart } from './chart.js';
import { figure, type Group, isMet, type Row, type Target } from './comparison.js';
import { pathOf } from './programs.js';

const HEAD = ['Figure', 'Unit', 'Ours', 'Peer', 'Ratio', 'Target', 'Result'];

const inProject = (path: string): string => pathOf(`../../${path}`);

function cells(row: Row): string[] {
  const { peer, ratio, target } = row;
  return [
    row.figure,
    row.unit,
    figure(row.ours),
    peer === undefined ? '' : `${figure(peer.value)} (${peer.name})`,
    ratio === undefined ? '' : figure(ratio),
    ...(target === undefined ? ['', ''] : [bound(target), isMet(row) ? 'met' : 'MISSED']),
  ];
}

const bound = (target: Target): string =>
  'atMost' in target ? `≤ ${figure(target.atMost)}` : `≥ ${figure(target.atLeast)}`;

export function printRows(rows: readonly Row[]): void {
  printTable(HEAD, rows.map(cells));
}

/** Returns the chart's path in the project, or undefined if there was no ratio to draw. */
export async function saveChart(
  { name, title }: Group,
  rows: readonly Row[],
  folder: string,
): Promise<string | undefined> {
  const chart = drawChart(title[0].toUpperCase() + title.slice(1), rows);
  if (chart === undefined) return undefined;
  const path = `${folder}/${name}.svg`;
  await mkdir(inProject(folder), { recursive: true });
  await writeFile(inProject(path), chart);
  return path;
}

/** Replaces the chart and table between the group's two HTML comments in docs/performance.md. */
export async function updateDocs(
  { name, title }: Group,
  rows: readonly Row[],
  hasChart: boolean,
): Promise<void> {
  const page = inProject('docs/performance.md');
  const start = `<!-- ${name} -->`;
  const end = `<!-- /${name} -->`;
  const text = await readFile(page, 'utf8');
  if (!text.includes(start) || !text.includes(end)) {
    throw new Error(`docs/performance.md needs the marks ${start} and ${end}`);
  }
  const table = [HEAD, HEAD.map(() => '-'), ...rows.map(cells)].map((row) => `|${row.join('|')}|`);
  const chart = hasChart ? [`![Chart: ${title}](charts/${name}.svg)`, ''] : [];
  const lines = [
    text.split(start)[0] + start,
    '',
    ...chart,
    ...table,
    '',
    end + text.split(end)[1],
  ];
  await writeFile(page, await format(lines.join('\n'), { parser: 'markdown' }));
}
