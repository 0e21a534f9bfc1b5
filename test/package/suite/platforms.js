/** Where the package cannot run, it installs and imports, and each first call says why. */
import { existsSync, readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import test from 'ava';
import { entryPoints } from '../entry-points.js';
import { fromTarball, install, lazily, PROGRAMS_FOLDER, runWith, tarball } from '../projects.js';

const CLI = 'node_modules/udapl/dist/cli/main.js';

const pretending = (system) => ({
  PRETEND: system,
  NODE_OPTIONS: `--import=${JSON.stringify(join(PROGRAMS_FOLDER, 'pretend.js'))}`,
});

/** koffi's install script fails on this pretended Mac, as it does on a processor that it has no binary for. */
const withoutKoffi = lazily(() => install(tarball, { variables: pretending('darwin arm64') }));

async function assertRefused(t, cwd, variables, reason) {
  const specifiers = entryPoints.map(({ specifier }) => specifier);
  const output = await runWith(variables)(cwd, 'node', 'first-calls.js', ...specifiers);
  const errors = Object.entries(JSON.parse(output));
  t.not(errors.length, 0);
  for (const [call, { code, message }] of errors) {
    t.is(code, 'DAT_PROVIDER_NOT_FOUND', call);
    t.regex(message, reason, call);
  }
}

test('it installs on macOS, and its types need no koffi', async (t) => {
  const modules = join(await withoutKoffi(), 'node_modules');
  t.false(existsSync(join(modules, 'koffi')));
  const types = readdirSync(join(modules, 'udapl'), { recursive: true }).filter((file) =>
    file.endsWith('.d.ts'),
  );
  t.not(types.length, 0);
  t.deepEqual(
    types.filter((file) => /['"]koffi['"]/.test(readFileSync(join(modules, 'udapl', file)))),
    [],
  );
});

test('without koffi, each first call says so', async (t) => {
  await assertRefused(t, await withoutKoffi(), {}, /^udapl could not load koffi.*; install/);
});

test('where addons are forbidden, each first call says so', async (t) => {
  const variables = { NODE_OPTIONS: '--no-addons' };
  await assertRefused(
    t,
    await fromTarball(),
    variables,
    /^udapl could not load koffi.*; allow addons/,
  );
});

for (const system of ['darwin arm64', 'win32 x64', 'linux s390x']) {
  test(`on ${system}, every entry point imports, and each first call says why it fails`, async (t) => {
    const [platform, arch] = system.split(' ');
    const reason = new RegExp(`^udapl runs only on Linux .* ${platform} \\(${arch}\\)$`);
    await assertRefused(t, await fromTarball(), pretending(system), reason);
  });
}

test('on Windows, the command has its help, and says why it can do no more', async (t) => {
  const cwd = await fromTarball();
  const udapl = (...args) => runWith(pretending('win32 x64'))(cwd, 'node', CLI, ...args);
  t.regex(await udapl('--help'), /^Usage: udapl/);
  for (const command of [['info'], ['run', 'peer.js']]) {
    const { code, stderr } = await t.throwsAsync(udapl(...command));
    t.is(code, 1);
    t.regex(stderr, /^error: udapl runs only on Linux .* win32 \(x64\)\n$/m);
  }
});
