/** Projects that install the package as a user would, with no compiler to hand. */
import { execFile } from 'node:child_process';
import * as fs from 'node:fs';
import { tmpdir } from 'node:os';
import { delimiter, join, relative } from 'node:path';
import { promisify } from 'node:util';
import test from 'ava';
import { root } from './entry-points.js';

/** All that is on the path. git's own scripts need the last three. */
const COMMANDS = ['node', 'npm', 'npx', 'sh', 'git', 'basename', 'sed', 'uname'];
export const PROGRAMS_FOLDER = join(root, 'test/package/programs');
const NOT_IN_GIT = ['.git', 'node_modules', 'dist'];

const scratch = fs.mkdtempSync(join(tmpdir(), 'udapl-install-'));
test.after.always(() => fs.rmSync(scratch, { recursive: true }));

export const folder = (name) => fs.mkdtempSync(join(scratch, `${name}-`));

const PATH = folder('bin');
for (const name of COMMANDS) {
  const paths = process.env.PATH.split(delimiter).map((each) => join(each, name));
  fs.symlinkSync(paths.find(fs.existsSync), join(PATH, name));
}

export const env = {
  ...process.env,
  PATH,
  UDAPL_ADAPTER: 'soft',
  npm_config_prefer_offline: 'true',
  npm_config_audit: 'false',
  npm_config_loglevel: 'warn',
  npm_config_update_notifier: 'false',
  // Bun and Deno must not call home.
  DO_NOT_TRACK: '1',
  DENO_NO_UPDATE_CHECK: '1',
  DENO_DIR: folder('deno'),
  BUN_RUNTIME_TRANSPILER_CACHE_PATH: '0',
};

/** Returns a `run` that has these variables too. */
export const runWith =
  (variables) =>
  async (cwd, program, ...args) =>
    (await promisify(execFile)(program, args, { cwd, env: { ...env, ...variables } })).stdout;

export const run = runWith({});

export function lazily(make) {
  let made;
  return () => (made ??= make());
}

export const tarball = lazily(async () => {
  const destination = folder('tarball');
  await run(root, 'npm', 'pack', '--pack-destination', destination);
  return join(destination, fs.readdirSync(destination)[0]);
});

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

/** Returns a new project, which has the package and the files of `programs/`. */
export async function install(source, { flags = [], variables = {} } = {}) {
  const project = folder('project');
  fs.writeFileSync(join(project, 'package.json'), '{ "type": "module" }');
  fs.cpSync(PROGRAMS_FOLDER, project, { recursive: true });
  await runWith(variables)(project, 'npm', 'install', ...flags, await source());
  return project;
}

export const fromTarball = lazily(() => install(tarball));
export const fromGit = lazily(() => install(gitUrl));
