/** Whatever keeps a connection or its memory off the fast path: it still works, and says why once. */
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { realpathSync } from 'node:fs';
import { text } from 'node:stream/consumers';
import { fileURLToPath } from 'node:url';
import test from 'ava';
import { fullMatrix, quickOrFull } from '../../../matrix.js';

const PROGRAM = fileURLToPath(new URL('limited.js', import.meta.url));
const ROOT = fileURLToPath(new URL('../../../..', import.meta.url));
/** It may be a link to a folder outside the project. */
const MODULES = realpathSync(`${ROOT}node_modules`);

async function run(limit, { prefix = [], flags = [] } = {}) {
  const [command, ...args] = [...prefix, process.execPath, ...flags, PROGRAM, limit];
  const child = spawn(command, args, { stdio: ['ignore', 'pipe', 'pipe'] });
  const [stdout, stderr] = await Promise.all([
    text(child.stdout),
    text(child.stderr),
    once(child, 'exit'),
  ]);
  return { link: stdout.trim(), warnings: stderr.match(/UDAPL_SLOW_PATH.*/g) ?? [], stderr };
}

const permission = ['--permission', '--allow-net'].filter((flag) =>
  process.allowedNodeEnvironmentFlags.has(flag),
);
if (permission.length === 0) permission.push('--experimental-permission');

const CASES = {
  'no memfd_create': ['tcp', /cannot set up shared memory: memfd_create/, 'memfd_create'],
  'no process_vm_readv': ['shm', /two copies.*process_vm_readv is not allowed/, 'process_vm_readv'],
  'a limit on file sizes': [
    'shm',
    /shared memory cannot grow.*EFBIG/,
    'none',
    { prefix: ['prlimit', `--fsize=${4.5 * 2 ** 20}`] },
  ],
  "Node's permission model": [
    'tcp',
    /--allow-fs-read=\/proc/,
    'none',
    {
      flags: [
        ...permission,
        '--allow-addons',
        `--allow-fs-read=${ROOT}*`,
        `--allow-fs-read=${MODULES}/*`,
      ],
    },
  ],
  'a listener whose name is taken': ['tcp', /service point takes peers.*EADDRINUSE/, 'name'],
  'more allocations than stay mapped': ['shm', /mapped again and again/, 'mappings'],
  'a crowded table of keys': ['shm', /keys are open to peers/, 'keys'],
};

for (const title of quickOrFull(['no memfd_create', 'no process_vm_readv'], Object.keys(CASES))) {
  const [expectedLink, cause, ...args] = CASES[title];
  test(`${title}: the link is ${expectedLink}, with one warning`, async (t) => {
    const { link, warnings, stderr } = await run(...args);
    t.deepEqual([link, warnings.length], [expectedLink, 1], stderr);
    t.regex(warnings[0], cause);
  });
}

if (fullMatrix) {
  test('with no limit there is no warning', async (t) => {
    t.like(await run('none'), { link: 'shm', stderr: '' });
  });

  const asRoot = process.getuid() === 0 || process.env.CI ? test : test.skip;

  asRoot('a user id that stands for every unmapped user gets TCP (needs root)', async (t) => {
    const { link, warnings } = await run('none', { prefix: ['unshare', '--map-user=65534'] });
    t.is(link, 'tcp');
    t.regex(warnings.join(), /user id is 65534/);
  });

  asRoot(
    'the user "nobody" keeps shared memory where every id is mapped (needs root)',
    async (t) => {
      t.like(await run('nobody'), { link: 'shm' });
    },
  );
}
