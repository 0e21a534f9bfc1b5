/**
 * Bundles tsc's output with Rollup, which keeps top-level `const` and `class`. Each module is in
 * exactly one chunk, so its classes and its state exist once.
 *
 * A chunk exports only what other chunks import, since V8 folds a constant only if it is not
 * exported. Tests and benchmarks reach the rest through the chunk's `$modules()`, by way of a stub
 * at each module's own path.
 */
import { readFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { dirname, isAbsolute, join } from 'node:path';
import { rollup } from 'rollup';
import { relative } from './paths.js';

/** Every protocol needs all of these, so they share a chunk. */
const CORE = ['support', 'ffi', 'runtime', 'provider', 'dat'];
/** A module of this name is a program: it runs when it is loaded, so it joins no chunk. */
const PROGRAM = /[/\\-]main\.js$/;
/** The prefix of the generated module that defines a chunk's `$modules()`. */
const INDEX = '\0index:';
/** The prefix of a generated entry point. Rollup would merge the real one with its chunk. */
const ENTRY = '\0entry:';
/** The one CommonJS package that the library imports. Its code joins the core chunk. */
const INLINED = 'ref-struct-di';
/** The module that finds files from where its chunk, or an application's bundle, is. */
const OWN_FILES = 'support/own-files.js';

function chunkOf(module) {
  const [layer, folder] = module.split('/');
  if (CORE.includes(layer)) return 'core';
  return layer === 'protocols' ? folder : layer;
}

const chunkFile = (chunk) => `chunks/${chunk}.js`;
const specifier = (from, to) => relative(dirname(from), to).replace(/^(?!\.)/, './');

function indexOf(compiled, modules) {
  return [
    ...modules.map(
      (module, i) => `import * as module${i} from ${JSON.stringify(join(compiled, module))};`,
    ),
    'export const $modules = () => ({',
    ...modules.map((module, i) => `  '${module}': module${i},`),
    '});',
  ].join('\n');
}

function stubOf(module, names) {
  if (names.some((name) => name === '*' || name === 'default')) {
    throw new Error(`${module} must list its exports by name`);
  }
  return [
    `import { $modules } from '${specifier(module, chunkFile(chunkOf(module)))}';`,
    `export const { ${names.join(', ')} } = $modules()['${module}'];\n`,
  ].join('\n');
}

/**
 * Returns `INLINED` as an ES module, with its licence. Its own `require` of Node's modules would
 * throw in an application's ESM bundle. It uses the package `debug` only to log.
 */
function inlined() {
  const { resolve } = createRequire(import.meta.url);
  const read = (file) => readFileSync(resolve(`${INLINED}/${file}`), 'utf8');
  return `/*! ${INLINED}\n\n${read('LICENSE')}*/
import assert from 'node:assert';
import { inspect } from 'node:util';
export default ((module, require) => {
${read('lib/struct.js')}
return module.exports;
})({}, (name) => ({ assert, util: { inspect }, debug: () => () => {} })[name]);`;
}

/** Returns a map from each path in `dist` to its text. `modules` are paths in `compiled`. */
export async function bundle({ compiled, dist, modules, entryPoints }) {
  const library = modules.filter((module) => !PROGRAM.test(module));
  const programs = modules.filter((module) => PROGRAM.test(module));
  const files = new Map();

  const plugin = {
    name: 'udapl',
    buildStart() {
      for (const chunk of new Set(library.map(chunkOf))) {
        const file = { id: INDEX + chunk, fileName: chunkFile(chunk) };
        this.emitFile({ type: 'chunk', ...file, preserveSignature: 'allow-extension' });
      }
    },
    resolveId: (id) => (id.startsWith('\0') || id === INLINED ? id : null),
    load(id) {
      if (id === INLINED) return inlined();
      if (id.startsWith(ENTRY))
        return `export * from ${JSON.stringify(join(compiled, id.slice(ENTRY.length)))};`;
      if (id.startsWith(INDEX)) {
        return indexOf(
          compiled,
          library.filter((module) => INDEX + chunkOf(module) === id),
        );
      }
      if (!modules.includes(relative(compiled, id))) this.error(`The source of ${id} has gone`);
      return { code: readFileSync(id, 'utf8'), map: readFileSync(`${id}.map`, 'utf8') };
    },
    buildEnd(error) {
      if (error) return;
      for (const module of library.filter((each) => !entryPoints.includes(each))) {
        files.set(module, stubOf(module, this.getModuleInfo(join(compiled, module)).exports));
      }
    },
    // A module of the command finds files relative to its own path, not its chunk's.
    resolveImportMeta(property, { chunkId, moduleId }) {
      const module = relative(compiled, moduleId);
      if (property !== 'url') this.error(`${module} may use only import.meta.url`);
      if (module === chunkId || module === OWN_FILES) return null;
      if (chunkOf(module) !== 'cli') this.error(`${module} may be bundled: use ${OWN_FILES}`);
      return `new URL('${specifier(chunkId, module)}', import.meta.url).href`;
    },
    renderChunk: (code) => ({ code: code + restoredNames(code), map: null }),
  };

  const build = await rollup({
    input: Object.fromEntries([
      ...entryPoints.map((module) => [module, ENTRY + module]),
      ...programs.map((module) => [module, join(compiled, module)]),
    ]),
    external: (id) => /^[\w@]/.test(id) && !isAbsolute(id) && id !== INLINED,
    preserveEntrySignatures: 'strict',
    treeshake: false,
    plugins: [plugin],
    onwarn({ message }) {
      throw new Error(message);
    },
  });
  const { output } = await build.generate({
    dir: dist,
    entryFileNames: '[name]',
    manualChunks(id) {
      if (id === INLINED) return 'core';
      if (id.startsWith(INDEX)) return id.slice(INDEX.length);
      return id.startsWith(ENTRY) || PROGRAM.test(id) ? undefined : chunkOf(relative(compiled, id));
    },
    generatedCode: { preset: 'es2015', symbols: false },
    hoistTransitiveImports: false,
    minifyInternalExports: false,
    sourcemap: true,
  });
  for (const { fileName, code, source } of output) files.set(fileName, code ?? source);
  return files;
}

/** Rollup renames the second `f` of a chunk to `f$1`, which stack traces would show. */
function restoredNames(code) {
  const renamed =
    /^(?:(?:async )?function\*? |const (?=\S+ = (?:async )?\(.*\) =>))((\w+)\$\d+)\b/gm;
  return [...code.matchAll(renamed)]
    .map(
      ([, binding, name]) => `\nObject.defineProperty(${binding}, 'name', { value: '${name}' });`,
    )
    .join('');
}
