/** Installs the package as a user would, with no compiler to hand. It needs the npm registry. */
import { execFile } from 'node:child_process';
import * as fs from 'node:fs';
import { tmpdir } from 'node:os';
import { delimiter, join, relative } from 'node:path';
import { promisify } from 'node:util';
import test from 'ava';
import { compilerOptions, entryPoints, root } from './entry-points.js';

/** All that is on the path. git's own scripts need the last three. */
const PROGRAMS = ['node', 'npm', 'npx', 'sh', 'git', 'basename', 'sed', 'uname'];
const NOT_IN_GIT = ['.git', 'node_modules', 'dist'];

const scratch = fs.mkdtempSync(join(tmpdir(), 'udapl-install-'));
test.after.always(() => fs.rmSync(scratch, { recursive: true }));

const folder = (name) => fs.mkdtempSync(join(scratch, `${name}-`));

const PATH = folder('bin');
for (const name of PROGRAMS) {
  const paths = process.env.PATH.split(delimiter).map((each) => join(each, name));
  fs.symlinkSync(paths.find(fs.existsSync), join(PATH, name));
}

const env = {
  ...process.env,
  PATH,
  UDAPL_ADAPTER: 'soft',
  npm_config_prefer_offline: 'true',
  npm_config_audit: 'false',
  npm_config_loglevel: 'warn',
  npm_config_update_notifier: 'false',
};

async function run(cwd, program, ...args) {
  return (await promisify(execFile)(program, args, { cwd, env })).stdout;
}

async function tarball() {
  const destination = folder('tarball');
  await run(root, 'npm', 'pack', '--pack-destination', destination);
  return join(destination, fs.readdirSync(destination)[0]);
}

/** A repository of its own, so that changes which are not yet committed are tested too. */
async function gitUrl() {
  const repository = folder('repository');
  const filter = (path) => !NOT_IN_GIT.includes(relative(root, path));
  fs.cpSync(root, repository, { recursive: true, filter });
  const git = (...args) =>
    run(repository, 'git', '-c', 'user.name=test', '-c', 'user.email=test@localhost', ...args);
  await git('init');
  await git('add', '.');
  await git('commit', '--quiet', '--no-gpg-sign', '--message', 'Test');
  return `git+file://${repository}`;
}

async function install(source) {
  const project = folder('project');
  fs.writeFileSync(join(project, 'package.json'), '{ "type": "module" }');
  await run(project, 'npm', 'install', await source());
  return project;
}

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

for (const [origin, source] of Object.entries({ 'a tarball': tarball, 'a git URL': gitUrl })) {
  let installed;
  const project = () => (installed ??= install(source));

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
