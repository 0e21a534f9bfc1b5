/** The package as its users meet it. Whatever is added to package.json's exports is checked too. */
import { mkdirSync, mkdtempSync, readFileSync, symlinkSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join, posix } from 'node:path';
import { fileURLToPath } from 'node:url';

export const root = fileURLToPath(new URL('../..', import.meta.url));
export const manifest = JSON.parse(readFileSync(join(root, 'package.json'), 'utf8'));

/** For each: what users import, and the paths of its types and of its source. */
export const entryPoints = Object.entries(manifest.exports)
  .filter(([path]) => path !== './package.json')
  .map(([path, { types }]) => ({
    specifier: posix.join(manifest.name, path),
    types,
    source: types.replace('/dist/', '/').replace(/\.d\.ts$/, '.ts'),
  }));

/** How a careful user compiles: strictly, and without `skipLibCheck`. */
export const compilerOptions = {
  strict: true,
  target: 'es2023',
  lib: ['es2023'],
  module: 'nodenext',
  types: ['node'],
  typeRoots: [join(root, 'node_modules/@types')],
};

/** Makes a temporary folder in which this tree's build can be imported by its name. */
export function linkedProject() {
  const project = mkdtempSync(join(tmpdir(), 'udapl-user-'));
  mkdirSync(join(project, 'node_modules'));
  symlinkSync(root, join(project, 'node_modules', manifest.name));
  symlinkSync(join(root, 'node_modules/rxjs'), join(project, 'node_modules/rxjs'));
  return project;
}
