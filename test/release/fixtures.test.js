/** Programs written for the release compile against this build, and run. See README.md. */
import { execFile } from 'node:child_process';
import { createHash } from 'node:crypto';
import { readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { basename, join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { promisify } from 'node:util';
import test from 'ava';
import { conformanceCases } from 'udapl/testing';
import { fullMatrix, quickOrFull } from '../matrix.js';
import { linkedProject, root } from '../package/entry-points.js';
import { casesLike, notPassed, resultsOf } from '../testing/helpers.js';
import { compile } from '../types/compiler.js';

const FIXTURES = join(root, 'test/release/fixtures/0.1.0');
const DIGEST = 'ba3d2e9ce20b0603f249d88aff57f3481ced04e0b6fa20bf16101eccbcab6f70';
/** Each sample costs a process, so the quick run leaves the others to the full matrix. */
const QUICK_SAMPLE = 'README-15.mts';
const DEADLINE_MS = 120_000;

const project = linkedProject();
test.after.always(() => rmSync(project, { recursive: true }));

const fixtures = readdirSync(FIXTURES, { recursive: true })
  .filter((file) => file.endsWith('.mts'))
  .sort()
  .map((file) => ({
    name: basename(file),
    source: readFileSync(join(FIXTURES, file), 'utf8'),
    isRunnable: file.startsWith('manual/') && !file.endsWith('.fragment.mts'),
  }));

const program = compile(new Map(fixtures.map(({ name, source }) => [join(project, name), source])));
program.emit();
const compiled = (name) => join(project, name.replace(/\.mts$/, '.mjs'));

test('no fixture has been edited, added or removed', (t) => {
  const hash = createHash('sha256');
  for (const { name, source } of fixtures) hash.update(`${name}\0${source}\0`);
  t.is(hash.digest('hex'), DIGEST, 'Restore the fixtures, and fix the library instead');
});

for (const { name, source, isRunnable } of fixtures) {
  test(`${name} compiles`, (t) => t.deepEqual(program.errorsIn(join(project, name)), []));
  if (!isRunnable || !(fullMatrix || name === QUICK_SAMPLE)) continue;

  test.serial(`${name} prints what it promises, and ends`, async (t) => {
    const { stdout } = await promisify(execFile)(process.execPath, [compiled(name)], {
      cwd: project,
      env: { ...process.env, UDAPL_ADAPTER: 'soft' },
      timeout: DEADLINE_MS,
    });
    const promised = [...source.matchAll(/\/\/ Prints: (.*)/g)].map(([, text]) => text);
    const missing = promised.filter((text) => !stdout.split('\n').includes(text));
    t.deepEqual(missing, [], stdout);
  });
}

const REGISTER_TRACING = `
  import { getProvider, registerProvider } from 'udapl/provider';
  import { tracingProvider } from './tracing-provider.mjs';
  export const traced = { writes: 0 };
  const trace = (line) => line.includes('> write #') && traced.writes++;
  registerProvider(tracingProvider(getProvider('soft'), trace));`;

test.serial('the released tracing provider passes the conformance suite', async (t) => {
  const preload = pathToFileURL(join(project, 'register-tracing.mjs'));
  writeFileSync(preload, REGISTER_TRACING);
  const cases = quickOrFull(casesLike(/^one-sided: mixed|^atomics: fetch-add/), conformanceCases);
  const results = await resultsOf('traced-soft', { cases, preload });
  t.deepEqual(notPassed(results), []);
  t.is(results.length, cases.length);
  t.not((await import(preload)).traced.writes, 0);
});
