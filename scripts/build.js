/**
 * `npm run build`: compiles with tsc, bundles the library, and leaves nothing else in dist/.
 * docs/architecture.md describes the result.
 */
import { spawnSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import * as fs from 'node:fs';
import { createRequire } from 'node:module';
import { dirname, join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { relative, withSlashes } from './paths.js';

const root = fileURLToPath(new URL('..', import.meta.url));
const dist = join(root, 'dist');
/** tsc's `outDir`. */
const compiled = join(dist, 'compiled');
/** Records the last bundle's inputs and outputs. */
const RECORD = 'compiled/bundle.json';
const BUILD_INFO = 'compiled/tsconfig.tsbuildinfo';
/** A change to any of these may change the bundle. */
const SETTINGS = [
  'package.json',
  'package-lock.json',
  'scripts/build.js',
  'scripts/bundle.js',
  'scripts/paths.js',
];
/** These use the library from outside, and stay as one file for each source. */
const UNBUNDLED = /^(examples|bench)\//;

const read = (...path) => fs.readFileSync(join(...path), 'utf8');
const readIfPresent = (path) => (fs.existsSync(path) ? read(path) : undefined);

/** Renames into place, since a test may be loading the file during another build. */
function write(file, text) {
  const path = join(dist, file);
  if (readIfPresent(path) === text) return;
  const temporary = `${path}.${process.pid}.tmp`;
  fs.mkdirSync(dirname(path), { recursive: true });
  fs.writeFileSync(temporary, text, { mode: text.startsWith('#!') ? 0o777 : 0o666 });
  fs.renameSync(temporary, path);
}

function copyUnbundled(module) {
  const map = JSON.parse(read(compiled, `${module}.map`));
  map.sources = [relative(dirname(join(dist, module)), join(root, module.replace(/js$/, 'ts')))];
  write(module, read(compiled, module));
  write(`${module}.map`, JSON.stringify(map));
}

/** Returns the files that it wrote, or would have written if anything had changed. */
async function bundleIfChanged(modules) {
  const hash = createHash('sha256');
  for (const file of SETTINGS) hash.update(readIfPresent(join(root, file)) ?? '');
  for (const module of modules) {
    hash
      .update(module)
      .update(read(compiled, module))
      .update(read(compiled, `${module}.map`));
  }
  const inputs = hash.digest('hex');
  const last = JSON.parse(readIfPresent(join(dist, RECORD)) ?? '{}');
  const isPresent = (file) => fs.existsSync(join(dist, file));
  if (last.inputs === inputs && last.outputs.every(isPresent)) return last.outputs;

  const { bundle } = await import('./bundle.js');
  const entryPoints = Object.values(JSON.parse(read(root, 'package.json')).exports)
    .filter((target) => typeof target === 'object')
    .map((target) => relative(dist, join(root, target.default)));
  const files = await bundle({ compiled, dist, modules, entryPoints });
  for (const [file, text] of files) write(file, text);
  const outputs = [...files.keys()];
  write(RECORD, JSON.stringify({ inputs, outputs }));
  return outputs;
}

/** tsc never deletes the output of a source that has gone. */
function removeAllBut(kept, folder = dist) {
  for (const entry of fs.readdirSync(folder, { withFileTypes: true })) {
    const path = join(folder, entry.name);
    if (entry.isDirectory()) removeAllBut(kept, path);
    else if (!kept.has(relative(dist, path)) && !path.endsWith('.tmp'))
      fs.rmSync(path, { force: true });
  }
  if (fs.readdirSync(folder).length === 0) fs.rmdirSync(folder);
}

// tsc emits despite type errors, so the build goes on, and fails at its end.
const tsc = createRequire(import.meta.url).resolve('typescript/bin/tsc');
process.exitCode = spawnSync(process.execPath, [tsc], { cwd: root, stdio: 'inherit' }).status ?? 1;

const modules = fs
  .readdirSync(compiled, { recursive: true })
  .map(withSlashes)
  .filter((file) => file.endsWith('.js') && fs.existsSync(join(root, file.replace(/js$/, 'ts'))))
  .sort();
const unbundled = modules.filter((module) => UNBUNDLED.test(module));
const bundled = await bundleIfChanged(modules.filter((module) => !UNBUNDLED.test(module)));
unbundled.forEach(copyUnbundled);

const scripts = [...unbundled, ...modules.map((module) => `compiled/${module}`)];
removeAllBut(
  new Set([
    RECORD,
    BUILD_INFO,
    ...bundled,
    ...scripts.flatMap((file) => [file, `${file}.map`]),
    ...modules.map((module) => module.replace(/js$/, 'd.ts')),
  ]),
);
