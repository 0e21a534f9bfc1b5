/** A minified esbuild bundle of every entry point, in a folder that has only koffi beside it. */
import { mkdirSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import test from 'ava';
import { build } from 'esbuild';
import { folder, fromTarball, lazily, run, runWith } from '../projects.js';

async function bundle(format, file) {
  const project = await fromTarball();
  const cwd = folder('bundle');
  mkdirSync(join(cwd, 'node_modules'));
  symlinkSync(join(project, 'node_modules/koffi'), join(cwd, 'node_modules/koffi'));
  const { warnings } = await build({
    entryPoints: [join(project, 'bundled.js')],
    outfile: join(cwd, file),
    bundle: true,
    platform: 'node',
    external: ['koffi'],
    minify: true,
    format,
  });
  return { cwd, warnings, cli: join(project, 'node_modules/udapl/dist/cli/main.js') };
}

for (const [format, file] of Object.entries({ esm: 'app.mjs', cjs: 'app.cjs' })) {
  const bundled = lazily(() => bundle(format, file));

  test(`a bundle in ${format} builds cleanly, and each entry point works`, async (t) => {
    const { cwd, warnings } = await bundled();
    t.deepEqual(warnings, []);
    t.is(await run(cwd, 'node', file), 'protocols\nworker\nrds\ncm\nmad\ntesting\n');
  });

  test(`a bundle in ${format} is a job under udapl run`, async (t) => {
    const { cwd, cli } = await bundled();
    t.is(await run(cwd, 'node', cli, 'run', '-n', '2', file, 'mpi'), '3\n3\n');
  });

  test(`a bundle in ${format} says that it cannot use PMIx`, async (t) => {
    const { cwd } = await bundled();
    const rank = runWith({ PMIX_RANK: '0', PMIX_NAMESPACE: 'job' })(cwd, 'node', file, 'mpi');
    const { stderr } = await t.throwsAsync(rank);
    t.regex(stderr, /^DAT_CONNECTION_EVENT_BROKEN: .*PMIx needs a helper program/m);
  });
}
