/** `udapl/cm` on real devices, and with Debian's programs on host 2. The checks are in cm/. */
import { execFileSync } from 'node:child_process';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { checks } from './cm/checks.js';
import { declareChecks, root, runInLab } from './lab.js';

const PACKAGES = ['rxjs/package.json', 'rxjs/dist/cjs', 'koffi', '@koromix', 'ref-struct-di'];
const NEEDED = [
  ...['package.json', 'dist', 'test/helpers.js', 'test/cm', 'test/lab'],
  ...[...PACKAGES, 'tslib', 'debug', 'ms'].map((name) => `node_modules/${name}`),
];

/** Loading modules one by one from this machine takes a guest longer than all the checks do. */
async function runFromMemory() {
  const folder = mkdtempSync(join(tmpdir(), 'udapl-cm-'));
  const archive = join(folder, 'project.tar');
  try {
    execFileSync('tar', ['cf', archive, '--exclude=*.d.ts', '--exclude=*.map', ...NEEDED], {
      cwd: root,
    });
    const unpack = 'mkdir /run/w && mount -t tmpfs none /run/w && cd /run/w && tar xf "$ARCHIVE"';
    return await runInLab(`${unpack} && node test/lab/cm/run.js`, {
      peer: 'test/lab/cm/serve-jobs',
      env: { ARCHIVE: archive },
      timeout: 420_000,
    });
  } finally {
    rmSync(folder, { recursive: true });
  }
}

let run;
declareChecks(checks, () => (run ??= runFromMemory()));
