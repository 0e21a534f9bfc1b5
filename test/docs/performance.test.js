/** What `npm run bench -- --docs` has written in performance.md. */
import test from 'ava';
import { GROUPS } from '../../dist/bench/groups/index.js';
import { disagreements } from '../bench/agreement.js';
import { read } from './markdown.js';

const page = read('docs/performance.md');

const blocks = [...page.matchAll(/<!-- (\S+) -->([^]*?)<!-- \/\1 -->/g)].map(([, name, text]) => {
  const lines = text.match(/^\| (?!Figure |-).*/gm) ?? [];
  const rows = lines.map((line) => line.slice(2, -1).trim().split(/ *\| /));
  return { name, text, rows, paired: rows.filter((cells) => cells.length > 3) };
});

test('the page has a table for each group, and no other', (t) => {
  const namesOf = (list) => list.map(({ name }) => name).sort();
  t.deepEqual(namesOf(blocks.filter(({ rows }) => rows.length > 0)), namesOf(GROUPS));
  t.is(blocks.length, GROUPS.length);
});

test('every row agrees with itself', (t) => {
  const faults = blocks.flatMap(({ name, paired }) =>
    paired.flatMap((cells) => disagreements(cells).map((part) => `${name}, ${cells[0]}: ${part}`)),
  );
  t.deepEqual(faults, []);
});

test('every row that has a peer is in a chart, with the same figures and words', (t) => {
  for (const { name, text, paired } of blocks.filter(({ paired }) => paired.length > 0)) {
    t.true(text.includes(`(charts/${name}.svg)`), name);
    const labels = read(`docs/charts/${name}.svg`).match(/[^>]+(?=<\/text>)/g);
    const expected = paired.flatMap(([figure, unit, ours, peer, , , words]) => [
      figure,
      `${ours} against ${peer.replace(' ', ` ${unit} `)}`,
      words,
    ]);
    t.deepEqual(labels.slice(1, -1), expected);
  }
});

test('the page has no targets or verdicts', (t) => {
  t.is(page.match(/\b(targets?|met|missed)\b/gi), null);
});
