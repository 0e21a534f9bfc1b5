/** Reads the manual: README.md and the pages in docs/. */
import { existsSync, readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { root } from '../package/entry-points.js';

export const pages = ['README.md', ...readdirSync(join(root, 'docs')).map((name) => `docs/${name}`)]
  .filter((page) => page.endsWith('.md') && existsSync(join(root, page)))
  .sort();

const FENCE = /^( *)```(.*)\n([^]*?)^\1```$/gm;

export const read = (page) => readFileSync(join(root, page), 'utf8');
const proseOf = (page) => read(page).replace(FENCE, '');

/** The blocks of TypeScript or JavaScript. `line` is the fence's, and `mark` what follows it. */
export function samplesOf(page) {
  const text = read(page);
  return [...text.matchAll(FENCE)]
    .filter(([, , mark]) => /^(ts|js|typescript|javascript)\b/.test(mark))
    .map(({ 2: mark, 3: source, index }) => ({
      page,
      mark: mark.trim(),
      line: text.slice(0, index).split('\n').length,
      source,
    }));
}

/** The targets of a page's links, except those that are absolute URLs. */
export function linksOf(page) {
  const links = proseOf(page)
    .replace(/`[^`]*`/g, '')
    .matchAll(/\]\(([^)\s]+)\)|^\[[^\]]+\]: +(\S+)/gm);
  return [...links].map((match) => match[1] ?? match[2]).filter((link) => !/^[a-z]+:/.test(link));
}

/** The anchors that GitHub gives to a page's headings. */
export function anchorsOf(page) {
  return [...proseOf(page).matchAll(/^#+ +(.*)/gm)].map(([, heading]) =>
    heading
      .toLowerCase()
      .replace(/[^\p{L}\p{N} _-]/gu, '')
      .replaceAll(' ', '-'),
  );
}

/** The rows of a page's tables, headings included, each as a list of its cells. */
function rowsOf(page) {
  const lines = proseOf(page).match(/^\|.*\|$/gm);
  return lines.map((line) =>
    line
      .slice(1, -1)
      .split('|')
      .map((cell) => cell.trim()),
  );
}

/** What limits.md states for an adapter, shaped like its attributes. */
export function statedLimits(adapter) {
  const rows = rowsOf('docs/limits.md');
  const column = rows[0].indexOf(`\`${adapter}\``);
  const limits = {};
  for (const row of rows.filter((each) => each.length === rows[0].length).slice(2)) {
    const [name, part] = row[0].replaceAll('`', '').split('.');
    const value = row[column] === 'none' ? undefined : Number(row[column].replaceAll(',', ''));
    limits[name] = part && value !== undefined ? { ...limits[name], [part]: value } : value;
  }
  return limits;
}
