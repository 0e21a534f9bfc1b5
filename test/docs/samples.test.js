/**
 * Each `ts` sample of the manual is compiled and run as a user's program would be, and must print
 * each line that a comment in it promises with "// Prints: ". A `ts fragment` is only compiled.
 * The quick run compiles them all, and runs the README's.
 * The manual's links must lead somewhere.
 */
import { execFile } from 'node:child_process';
import { existsSync, rmSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { promisify } from 'node:util';
import test from 'ava';
import { fullMatrix } from '../matrix.js';
import { linkedProject, root } from '../package/entry-points.js';
import { compile } from '../types/compiler.js';
import { anchorsOf, linksOf, pages, samplesOf } from './markdown.js';

const DEADLINE_MS = 120_000;

const project = linkedProject();
test.after.always(() => rmSync(project, { recursive: true }));

const samples = pages.flatMap(samplesOf).map((sample) => ({
  ...sample,
  stem: join(project, `${sample.page.replace(/\W/g, '-')}-${sample.line}`),
}));

// Blank lines make the compiler's line numbers those of the page.
const program = compile(
  new Map(samples.map(({ stem, line, source }) => [`${stem}.mts`, '\n'.repeat(line) + source])),
);
program.emit();

for (const { page, line, mark, source, stem } of samples) {
  if (mark !== 'ts' || !(fullMatrix || page === 'README.md')) {
    test(`the sample at ${page}:${line} compiles`, (t) => {
      t.regex(mark, /^ts( fragment)?$/);
      t.deepEqual(program.errorsIn(`${stem}.mts`), []);
    });
    continue;
  }
  test.serial(`the sample at ${page}:${line} compiles, runs and ends`, async (t) => {
    t.deepEqual(program.errorsIn(`${stem}.mts`), []);
    const { stdout } = await promisify(execFile)(process.execPath, [`${stem}.mjs`], {
      cwd: project,
      env: { ...process.env, UDAPL_ADAPTER: 'soft' },
      timeout: DEADLINE_MS,
    });
    const promised = [...source.matchAll(/\/\/ Prints: (.*)/g)].map(([, text]) => text);
    const missing = promised.filter((text) => !stdout.split('\n').includes(text));
    t.deepEqual(missing, [], stdout);
  });
}

test('the manual has samples', (t) => t.not(samples.length, 0));

function resolves(page, link) {
  const [path, anchor] = link.split('#');
  const target = path === '' ? page : join(dirname(page), decodeURI(path));
  if (!existsSync(join(root, target))) return false;
  return anchor === undefined || !target.endsWith('.md') || anchorsOf(target).includes(anchor);
}

test('every relative link leads to a file, and to a heading in it', (t) => {
  const links = pages.flatMap((page) => linksOf(page).map((link) => [page, link]));
  t.not(links.length, 0);
  const broken = links.filter(([page, link]) => !resolves(page, link));
  t.deepEqual(broken, []);
});
