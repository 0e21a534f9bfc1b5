/** Registry files that are damaged, or made up. FUZZ_RUNS and FUZZ_SEED steer the run. */
import { readFileSync } from 'node:fs';
import { isDeepStrictEqual } from 'node:util';
import test from 'ava';
import fc from 'fast-check';
import { parseRegistry } from '../../dist/provider/dat-conf.js';
import { fuzzSettings } from '../fuzz-settings.js';
import { quickOrFull } from '../matrix.js';

const clean = readFileSync(new URL('dat.conf', import.meta.url), 'utf8');
const REST = 'u2.0 threadsafe default libdaplofa.so.2 dapl.2.0 "eth2 0" ""';

const holds = (t, property) =>
  t.notThrows(() => fc.assert(property, fuzzSettings(quickOrFull(40, 300))));

const awkward = fc.constantFrom(
  '"',
  '\\',
  '#',
  ' ',
  '\t',
  '\0',
  '\x1b',
  '\x9b',
  '\u2028',
  '\ufeff',
);
const anyCharacter = fc.string({ unit: 'binary', maxLength: 1 });
const piece = fc.oneof(fc.constantFrom(...clean.split(/(?=[ "\n])/), '\r'), awkward, anyCharacter);

/** The clean file, with some of its characters replaced. */
const damaged = fc
  .array(fc.tuple(fc.nat(clean.length), fc.nat(12), piece), { maxLength: 6 })
  .map((edits) =>
    edits.reduce((text, [at, cut, put]) => text.slice(0, at) + put + text.slice(at + cut), clean),
  );
const anyText = fc.oneof(damaged, fc.string({ unit: piece, size: 'large' }));

test('no text spoils the line after it, or gives more than one result for a line', (t) => {
  const property = fc.property(anyText, (before) => {
    const text = `${before}\ngood ${REST}`;
    const line = text.split(/\r\n?|\n/).length;
    const { entries, problems } = parseRegistry(text, 'fuzz');
    const lines = [
      ...entries.map((entry) => entry.line),
      ...problems.map((problem) => Number(/^fuzz line (\d+) was skipped: ./.exec(problem)[1])),
    ];
    const good = { name: 'good', line, target: 'eth2', devicePort: undefined };
    return new Set(lines).size === lines.length && isDeepStrictEqual(entries.at(-1), good);
  });
  holds(t, property);
});

test('a problem is one bounded line, with no control character from the file', (t) => {
  const property = fc.property(anyText, (text) =>
    parseRegistry(text, 'fuzz').problems.every((problem) => /^\P{Cc}{1,1100}$/u.test(problem)),
  );
  holds(t, property);
});

test('any name survives quoting', (t) => {
  const names = fc.string({ unit: fc.oneof(awkward, anyCharacter) });
  const property = fc.property(names, fc.boolean(), (name, escapeAll) => {
    fc.pre(!/[\r\n]/.test(name));
    const quoted = name.replace(escapeAll ? /./gsu : /["\\]/g, '\\$&');
    return parseRegistry(`"${quoted}" ${REST}`, 'fuzz').entries[0]?.name === name;
  });
  holds(t, property);
});

test('the longest line that a file can hold is skipped', (t) => {
  for (const unit of quickOrFull(['\\"'], ['a', 'a ', '"', '\\"', '\\', ' 1'])) {
    const line = `"${unit.repeat(2 ** 20 / unit.length)}`;
    t.like(parseRegistry(line, 'fuzz'), { entries: [], problems: { length: 1 } });
  }
});
