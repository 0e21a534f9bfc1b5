import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import test from 'ava';
import { readRegistry } from '../../dist/provider/dat-conf.js';

const clean = readFileSync(new URL('dat.conf', import.meta.url), 'utf8');
const ENTRIES = [
  { name: 'ofa-v2-ib0', line: 2, target: 'ib0', devicePort: undefined },
  { name: 'ofa-v2-mlx5_0-2', line: 3, target: 'mlx5_0', devicePort: 2 },
  { name: 'ofa-v2-mlx5_0-1u', line: 4, target: 'mlx5_0', devicePort: 1 },
];

function read(t, content) {
  const folder = mkdtempSync(join(tmpdir(), 'udapl-'));
  t.teardown(() => rmSync(folder, { recursive: true }));
  process.env.DAT_OVERRIDE = join(folder, 'dat.conf');
  if (content !== undefined) writeFileSync(process.env.DAT_OVERRIDE, content);
  return readRegistry();
}

const utf16 = Buffer.from(`\ufeff${clean}`, 'utf16le');
const forms = {
  clean,
  CRLF: clean.replaceAll('\n', '\r\n'),
  CR: clean.replaceAll('\n', '\r'),
  'a byte order mark': `\ufeff${clean}`,
  'UTF-16': utf16,
  'big-endian UTF-16': Buffer.from(utf16).swap16(),
  tabs: clean.replaceAll(' ', '\t'),
  'trailing comments': clean.replaceAll('\n', ' # a "comment\n'),
  'comments right after a quote': clean.replaceAll('\n', '#comment\n'),
  indents: clean.replaceAll('\n', '  \n  '),
  'no last newline': clean.trimEnd(),
  'library paths': clean.replaceAll('libdapl', '/usr/lib/libdapl'),
};

for (const [form, content] of Object.entries(forms)) {
  test.serial(`a file reads the same with ${form}`, (t) => {
    const { entries, problems } = read(t, content);
    t.deepEqual({ entries, problems }, { entries: ENTRIES, problems: [] });
  });
}

test.serial('a bad line is skipped with its number and cause, and the rest load', (t) => {
  const good = 'good u2.0 threadsafe default libdaplofa.so.2 dapl.2.0 "eth2 0" ""';
  const lines = [
    [good.replace(' ""', ''), /line 1 .* 7 fields, not 8/],
    [good.replace('u2.0', '2.0'), /line 2 .* "2.0" is not an API version/],
    [good.replace('" ""', ' ""'), /line 3 .* quote is not closed/],
    [good.replace('threadsafe', 'safe'), /line 4 .* "safe" is not threadsafe/],
    [good.replace('libdaplofa', 'lib\x1bother'), /line 5 .* "lib\\u001bother.so.2" is not a cma/],
    [good.replace('eth2 0', 'eth2'), /line 6 .* "eth2" is not a name and a number/],
  ];
  const { entries, problems } = read(t, [...lines.map(([line]) => line), good].join('\n'));
  t.deepEqual(entries, [{ name: 'good', line: 7, target: 'eth2', devicePort: undefined }]);
  t.is(problems.length, lines.length);
  lines.forEach(([, expected], index) => t.regex(problems[index], expected));
});

test.serial(
  'quotes keep blanks, # and escapes; kernel and nondefault entries are left out',
  (t) => {
    const rest = 'libdaplofa.so.2 dapl.2.0 "eth2 0" ""';
    const { entries, problems } = read(
      t,
      [
        `"my #1 \\"card\\"" u2.0 threadsafe default ${rest}`,
        `a#b u2.0 threadsafe default ${rest}`,
        `kernel k2.0 threadsafe default ${rest}`,
        `spare u2.0 threadsafe nondefault ${rest}`,
      ].join('\n'),
    );
    t.deepEqual([entries.map(({ name }) => name), problems], [['my #1 "card"', 'a#b'], []]);
  },
);

test.serial('an override that cannot be read is reported, with no fallback', (t) => {
  t.like(read(t), { entries: [] });
  t.regex(read(t).problems[0], /was not read.*ENOENT/);
  t.regex(read(t, Buffer.alloc(2 << 20)).problems[0], /larger than/);
});
