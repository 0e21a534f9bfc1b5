/** Builds the released commit from this repository's history, with today's node_modules. */
import { execFile, spawnSync } from 'node:child_process';
import { existsSync, mkdirSync, mkdtempSync, renameSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { root } from '../package/entry-points.js';

const COMMIT = '1168ce5fe720f6ab20c7a1394cab45ec3aea4c2d';
/** Code under node_modules/ resolves its dependencies there. */
const CACHE = join(root, 'node_modules/.cache/udapl-releases');

const run = (program, ...args) => promisify(execFile)(program, args, { cwd: root });

/** Why the release cannot be built here, or undefined if it can. */
export const whyUnavailable =
  spawnSync('git', ['cat-file', '-e', `${COMMIT}^{commit}`], { cwd: root }).status === 0
    ? undefined
    : `git does not find the released commit ${COMMIT.slice(0, 7)}; use a full clone`;

/** Resolves with the root of the built package. */
export async function releasedBuild() {
  const build = join(CACHE, COMMIT);
  if (existsSync(build)) return build;
  mkdirSync(CACHE, { recursive: true });
  // The rename is atomic, so an interrupted or concurrent run never sees half a build.
  const staging = mkdtempSync(join(CACHE, 'staging-'));
  try {
    const archive = join(staging, 'source.tar');
    await run('git', 'archive', '--output', archive, COMMIT);
    await run('tar', '-xf', archive, '-C', staging, '--exclude=test', '--exclude=bench');
    rmSync(archive);
    // Its types were checked at the release, and later versions of @types/node must not fail it.
    const tsc = join(root, 'node_modules/typescript/bin/tsc');
    await run(process.execPath, tsc, '-p', staging, '--noCheck', '--declaration', 'false');
    renameSync(staging, build);
  } catch (error) {
    if (!existsSync(build)) throw error;
  } finally {
    rmSync(staging, { recursive: true, force: true });
  }
  return build;
}
