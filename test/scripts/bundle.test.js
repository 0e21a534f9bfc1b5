/** The bundle in dist/, against tsc's output from which it is made. */
import { execFile } from 'node:child_process';
import { readdirSync, readFileSync } from 'node:fs';
import { basename, dirname, join } from 'node:path';
import { promisify } from 'node:util';
import test from 'ava';
import ts from 'typescript';
import { DatError } from 'udapl';
import { entryPoints, root } from '../package/entry-points.js';

const dist = join(root, 'dist');
const moduleOf = ({ source }) => source.replace(/ts$/, 'js');

/** The names of the chunks that loading a file loads. */
function chunksOf(path, found = new Set()) {
  for (const { fileName } of ts.preProcessFile(readFileSync(path, 'utf8')).importedFiles) {
    const chunk = basename(fileName, '.js');
    if (!fileName.startsWith('.') || found.has(chunk)) continue;
    chunksOf(join(dirname(path), fileName), found.add(chunk));
  }
  return found;
}

for (const entryPoint of entryPoints) {
  test(`${entryPoint.specifier} exports what its source does, and no more`, async (t) => {
    const compiled = await import(join(dist, 'compiled', moduleOf(entryPoint)));
    t.deepEqual(Object.keys(await import(entryPoint.specifier)), Object.keys(compiled));
  });
}

test('an entry point loads no other entry point but the one it stands on', (t) => {
  const names = entryPoints.map(({ specifier }) => basename(specifier));
  for (const [i, name] of names.entries()) {
    const chunks = chunksOf(join(dist, moduleOf(entryPoints[i])));
    const allowed = name === 'rpc' ? ['rpc', 'channel'] : [name];
    t.true(chunks.has('core'));
    t.deepEqual(
      names.filter((other) => chunks.has(other) && !allowed.includes(other)),
      [],
      name,
    );
  }
});

test('entry points and internal paths share each class', async (t) => {
  for (const specifier of ['udapl/channel', 'udapl/provider', join(dist, 'support/errors.js')]) {
    t.is((await import(specifier)).DatError, DatError);
  }
});

test('every exported class and function keeps its name', async (t) => {
  const renamed = [];
  for (const file of readdirSync(join(dist, 'chunks')).filter((each) => each.endsWith('.js'))) {
    const { $modules } = await import(join(dist, 'chunks', file));
    const values = Object.values($modules()).flatMap(Object.values);
    const names = values.filter((value) => typeof value === 'function').map(({ name }) => name);
    renamed.push(...names.filter((name) => /\$\d/.test(name)));
  }
  t.deepEqual(renamed, []);
});

test('a stack trace maps to the line of the source', async (t) => {
  const program = "(await import('udapl')).openAdapter('soft', { noSuchOption: 1 })";
  const args = ['--enable-source-maps', '--input-type=module', '-e', program];
  const { stderr } = await t.throwsAsync(
    promisify(execFile)(process.execPath, args, { cwd: root }),
  );
  const [, path, line] = /at .*\((\S+\.ts):(\d+):\d+\)/.exec(stderr);
  t.regex(readFileSync(path, 'utf8').split('\n')[line - 1], /throw |new DatError/);
});
