/** The installed package. It needs the npm registry. The suites share one process, and so one install. */
import * as fs from 'node:fs';
import { join } from 'node:path';
import test from 'ava';
import { compilerOptions, entryPoints, root } from './entry-points.js';
import { fromGit, fromTarball, run } from './projects.js';
import './suite/bundles.js';
import './suite/platforms.js';
import './suite/runtimes.js';

/** It compiles only if each entry point has types, and prints how much each one exports. */
const IMPORTER = entryPoints
  .map(
    ({ specifier }, index) => `
      import * as entry${index} from '${specifier}';
      // @ts-expect-error A module with no types would allow this.
      entry${index}.noSuchExport;
      console.log('${specifier}', Object.keys(entry${index}).length);`,
  )
  .join('');

test('CommonJS can require every entry point', async (t) => {
  const specifiers = entryPoints.map(({ specifier }) => specifier);
  const program = 'process.argv.slice(1).map((each) => require(each).DatError.name).join()';
  const output = await run(await fromTarball(), 'node', '-p', program, ...specifiers);
  t.is(output.trim(), specifiers.map(() => 'DatError').join());
});

for (const [origin, project] of Object.entries({
  'a tarball': fromTarball,
  'a git URL': fromGit,
})) {
  test(`from ${origin}, every entry point imports with its types`, async (t) => {
    const cwd = await project();
    const tsconfig = { compilerOptions, files: ['importer.ts'] };
    fs.writeFileSync(join(cwd, 'tsconfig.json'), JSON.stringify(tsconfig));
    fs.writeFileSync(join(cwd, 'importer.ts'), IMPORTER);
    await run(cwd, 'node', join(root, 'node_modules/typescript/bin/tsc'));
    const output = await run(cwd, 'node', 'importer.js');
    for (const { specifier } of entryPoints)
      t.regex(output, new RegExp(`^${specifier} [1-9]`, 'm'));
  });

  test(`from ${origin}, npx udapl perf runs`, async (t) => {
    const perf = ['perf', 'send-lat', '--iterations', '1000', '--json'];
    // Without --no, a missing command would be looked for on the registry.
    const result = JSON.parse(await run(await project(), 'npx', '--no', '--', 'udapl', ...perf));
    t.like(result, { test: 'send-lat', adapter: 'soft', iterations: 1000 });
    t.true(result.p50Micros > 0);
  });

  test(`from ${origin}, npx udapl run starts a job`, async (t) => {
    const script = join(await project(), 'job.mjs');
    const sum = "console.log(await (await init({ adapter: 'soft' })).allReduce(1, 'sum'))";
    fs.writeFileSync(script, `import { init } from 'udapl/mpi'; ${sum}`);
    t.is(
      await run(await project(), 'npx', '--no', '--', 'udapl', 'run', '-n', '2', script),
      '2\n2\n',
    );
    t.true(fs.existsSync(join(await project(), 'node_modules/udapl/dist/ffi/pmix/helper-main.js')));
  });

  test(`from ${origin}, nothing comes but the product`, async (t) => {
    const files = fs.readdirSync(join(await project(), 'node_modules/udapl'), { recursive: true });
    const unwanted = /^(test|dist\/(bench|examples|compiled))\b|\.(c|tsbuildinfo)$|(?<!\.d)\.ts$/;
    t.deepEqual(
      files.filter((file) => unwanted.test(file)),
      [],
    );
    t.true(files.includes('LICENSE'));
    t.true(files.includes('dist/chunks/core.js.map'));
    t.true(files.includes('dist/testing/conformance/server-main.js'));
    t.false(files.includes('dist/runtime/engine.js'));
  });
}
