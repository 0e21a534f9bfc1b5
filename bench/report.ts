/** Shows a group's results: in the terminal, as a chart, and in the manual. */
import { mkdir, readFile, writeFile } from 'node:fs/promises';
import { format } from 'prettier';
import { printTable } from '../cli/terminal.js';
import { drawChart } from './chart.js';
import type { Group, Row } from './comparison.js';
import { pathOf } from './programs.js';
import { manualTables, type Table, terminalTable } from './tables.js';

const inProject = (path: string): string => pathOf(`../../${path}`);

const markdownOf = ({ head, body }: Table): string =>
  [head, head.map(() => '-'), ...body].map((cells) => `|${cells.join('|')}|`).join('\n');

export function printRows(rows: readonly Row[]): void {
  const { head, body } = terminalTable(rows);
  printTable(head, body);
}

/** Returns the chart's path in the project, or undefined if there was no ratio to draw. */
export async function saveChart(
  { name, title }: Group,
  rows: readonly Row[],
  folder: string,
): Promise<string | undefined> {
  const heading = title.replace(/^(?!udapl)./, (first) => first.toUpperCase());
  const chart = drawChart(heading, rows);
  if (chart === undefined) return undefined;
  const path = `${folder}/${name}.svg`;
  await mkdir(inProject(folder), { recursive: true });
  await writeFile(inProject(path), chart);
  return path;
}

/** Replaces the chart and tables between the group's two HTML comments in docs/performance.md. */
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
  const blocks = [
    text.split(start)[0] + start,
    ...(hasChart ? [`![Chart: ${title}](charts/${name}.svg)`] : []),
    ...manualTables(rows).map(markdownOf),
    end + text.split(end)[1],
  ];
  await writeFile(page, await format(blocks.join('\n\n'), { parser: 'markdown' }));
}
