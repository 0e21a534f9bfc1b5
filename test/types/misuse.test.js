/**
 * programs/ has a file of misuse for each entry point. `@ts-expect-error` accepts any error, even
 * a typo in the program, so each directive here also quotes a part of the error's message.
 */
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import test from 'ava';
import { entryPoints, root } from '../package/entry-points.js';
import { compile } from './compiler.js';

const DIRECTIVE = /\/\/ @ts-expect-error (.+)/;

const pathOf = (name) => join(root, 'test/types/programs', `${name.replace('/', '-')}.mts`);

/** A program with one of each mistake that `mismatchesIn` must report. */
const CONTROL = `import { openAdapter } from 'udapl';
// @ts-expect-error is not assignable
openAdapter('soft');
// @ts-expect-error is not assignable
openAdaptor(0);
openAdapter(0);`;

const sources = new Map([[pathOf('control'), CONTROL]]);
for (const { specifier } of entryPoints) {
  sources.set(pathOf(specifier), readFileSync(pathOf(specifier), 'utf8'));
}

// Without the directives the compiler reports every error, and the lines keep their numbers.
const withoutDirectives = (source) => source.replace(new RegExp(DIRECTIVE, 'g'), '');
const { errorsIn } = compile(
  new Map([...sources].map(([path, source]) => [path, withoutDirectives(source)])),
);

/** The directives that no error matches, and the errors that no directive announces. */
function mismatchesIn(path) {
  const errors = errorsIn(path);
  const expected = sources
    .get(path)
    .split('\n')
    .map((text, index) => ({ line: index + 2, quote: DIRECTIVE.exec(text)?.[1] }))
    .filter(({ quote }) => quote !== undefined);
  const matches = (error, { line, quote }) => error.line === line && error.message.includes(quote);
  return {
    missing: expected.filter((each) => !errors.some((error) => matches(error, each))),
    unexpected: errors.filter((error) => !expected.some((each) => matches(error, each))),
  };
}

for (const { specifier } of entryPoints) {
  test(`misuse of ${specifier} does not compile`, (t) => {
    t.regex(sources.get(pathOf(specifier)), DIRECTIVE);
    t.deepEqual(mismatchesIn(pathOf(specifier)), { missing: [], unexpected: [] });
  });
}

test('misuse that compiles, the wrong error and an unannounced error are each reported', (t) => {
  const { missing, unexpected } = mismatchesIn(pathOf('control'));
  const linesOf = (list) => list.map(({ line }) => line);
  t.deepEqual(linesOf(missing), [3, 5]);
  t.deepEqual(linesOf(unexpected), [5, 6]);
});
