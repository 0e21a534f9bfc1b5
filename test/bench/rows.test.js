/** How measurements become rows, tables and charts. */
import test from 'ava';
import fc from 'fast-check';
import { drawChart } from '../../dist/bench/chart.js';
import { compareLists, compareWithBest, rowOf } from '../../dist/bench/comparison.js';
import { manualTables, terminalTable } from '../../dist/bench/tables.js';
import { disagreements } from './agreement.js';

const row = (unit, ours, theirs, target) =>
  rowOf({ figure: 'x', target }, ours, { name: 'them', unit }, theirs);
const valuesOf = ({ ours, peer, ratio, range }) => [ours, peer.value, ratio, range];
const cellsOf = (each) => manualTables([each])[0].body[0];
const replay = (values) => async () => values.shift();

const LONE = { figure: 'lone', unit: 'KiB', ours: 72.64, target: { atMost: 64 } };

test('a row takes all its values from the pair with the median ratio', (t) => {
  // The medians of the two sides are 8 and 10, which are not a pair.
  const ours = [30, 8, 4, 6, 40];
  const theirs = [20, 16, 1, 3, 10];
  t.deepEqual(valuesOf(row('µs', ours, theirs)), [6, 3, 2, [0.5, 4]]);
  t.deepEqual(valuesOf(row('MiB/s', ours, theirs)), [6, 3, 2, [0.5, 4]]);
});

test('of two middle pairs, a row takes the one that is worse for us', (t) => {
  const ours = [40, 1, 9, 4];
  const theirs = [10, 1, 3, 2];
  t.deepEqual(valuesOf(row('ms', ours, theirs)), [9, 3, 3, [1, 4]]);
  t.deepEqual(valuesOf(row('KiB', ours, theirs)), [9, 3, 3, [1, 4]]);
  t.deepEqual(valuesOf(row('calls/s', ours, theirs)), [4, 2, 2, [1, 4]]);
});

test('a failed measurement in any pair is an error', (t) => {
  for (const bad of [NaN, 0, -1, Infinity, undefined]) {
    t.throws(() => row('µs', [1, 1, bad], [1, 1, 1]), { message: /^x gave/ });
    t.throws(() => row('µs', [1, 1, 1], [1, 1, bad]), { message: /^them gave/ });
  }
});

test('of several peers, every pair is with the one whose median is best', async (t) => {
  const against = async (unit) => {
    const peers = [
      { name: 'low', unit, measure: replay([2, 50, 4]) },
      { name: 'high', unit, measure: replay([1, 10, 20]) },
    ];
    const [best] = await compareWithBest(3, peers, [{ figure: 'x', measure: replay([2, 5, 8]) }]);
    return [best.peer.name, ...valuesOf(best)];
  };
  t.deepEqual(await against('µs'), ['low', 2, 2, 1, [0.1, 2]]);
  t.deepEqual(await against('MiB/s'), ['high', 5, 10, 0.5, [0.4, 2]]);
});

test('figures that are measured in one run each have their own median pair', async (t) => {
  const runs = (a, b) => replay(a.map((value, i) => [value, b[i]]));
  const peer = { name: 'them', unit: 'µs', measure: runs([1, 2, 3], [10, 20, 30]) };
  const headings = [{ figure: 'a' }, { figure: 'b' }];
  const rows = await compareLists(3, peer, runs([1, 4, 9], [50, 20, 90]), headings);
  t.deepEqual(rows.map(valuesOf), [
    [4, 2, 2, [1, 3]],
    [90, 30, 3, [1, 5]],
  ]);
});

test('the ratio shown is the quotient of the figures shown', (t) => {
  // Unrounded, the ratio is 0.991.
  t.deepEqual(cellsOf(row('ns', [100.6], [101.49])).slice(2, 6), [
    '101',
    '101 (them)',
    '1',
    '0.991 to 1',
  ]);
});

test('any row agrees with itself', (t) => {
  const value = fc.integer({ min: -3000, max: 7000 }).map((power) => 10 ** (power / 1000));
  const pairs = fc.array(fc.tuple(value, value), { minLength: 1, maxLength: 8 });
  const unit = fc.constantFrom('µs', 'MiB/s', 'KiB', '% of a core');
  const property = fc.property(unit, pairs, (unit, pairs) => {
    const [ours, theirs] = [0, 1].map((side) => pairs.map((pair) => pair[side]));
    t.deepEqual(disagreements(cellsOf(row(unit, ours, theirs))), []);
  });
  fc.assert(property, { numRuns: 500 });
});

test('the check of agreement finds each kind of fault', (t) => {
  const check = (...cells) => disagreements(['x', 'µs', '647', '795 (them)', ...cells]);
  t.deepEqual(check('0.814', '0.8 to 1.1', '1.2 × faster'), []);
  t.deepEqual(check('1.06', '0.8 to 1.1', '1.1 × slower'), ['ratio']);
  t.deepEqual(check('0.815', '0.8 to 1.1', '1.2 × faster'), ['ratio']);
  t.deepEqual(check('0.814', '0.9 to 1.1', '1.2 × faster'), ['range']);
  for (const words of ['1.2 × slower', '1.3 × faster', 'level']) {
    t.deepEqual(check('0.814', '0.8 to 1.1', words), ['words']);
  }
});

test('the words follow the direction and the kind of the unit', (t) => {
  const words = (unit, ours, theirs, scale) =>
    cellsOf({ ...row(unit, [ours], [theirs]), scale }).at(-1);
  t.is(words('µs', 13, 10), '1.3 × slower');
  t.is(words('µs', 3.91, 47), '12 × faster');
  t.is(words('messages/s', 28, 10), '2.8 × faster');
  t.is(words('MiB/s', 10, 25), '2.5 × slower');
  t.is(words('% of a core', 14, 10), '1.4 × more CPU');
  t.is(words('KiB', 10, 20), '2 × less memory');
  t.is(words('µs', 104, 100), 'level');
  t.is(words('µs', 100, 104), 'level');
  t.is(words('µs', 106, 100), '1.1 × slower');
  t.is(words('ms', 800, 100, 10), '1.3 × faster for each');
  t.is(words('KiB', 1090, 100, 10), '1.1 × more memory for each');
  t.is(words('KiB', 1010, 100, 10), 'level for each');
});

test("the manual's tables have no targets and no empty cells", (t) => {
  const paired = row('µs', [3, 2, 8], [2, 2, 2], { atMost: 1.1 });
  const lone = { head: ['Figure', 'Unit', 'Ours'], body: [['lone', 'KiB', '72.6']] };
  t.deepEqual(manualTables([LONE]), [lone]);
  t.deepEqual(manualTables([LONE, paired]), [
    {
      head: ['Figure', 'Unit', 'Ours', 'Peer', 'Ratio', 'Range', 'In words'],
      body: [['x', 'µs', '3', '2 (them)', '1.5', '1 to 4', '1.5 × slower']],
    },
    lone,
  ]);
});

test("the terminal's table judges each target, before rounding", (t) => {
  const { head, body } = terminalTable([
    row('µs', [3], [2], { atMost: 1.5 }),
    row('MiB/s', [3], [2], { atLeast: 2 }),
    row('µs', [150.4], [100], { atMost: 1.5 }),
    row('µs', [3], [2]),
    LONE,
  ]);
  t.deepEqual(
    [head, ...body].map((cells) => [cells[4], ...cells.slice(6)]),
    [
      ['Ratio', 'Target', 'Result'],
      ['1.5', '≤ 1.5', 'met'],
      ['1.5', '≥ 2', 'MISSED'],
      ['1.5', '≤ 1.5', 'MISSED (1.504 unrounded)'],
      ['1.5', '', ''],
      ['', '≤ 64', 'MISSED'],
    ],
  );
});

test("a chart shows the table's values, with better to the right whatever the unit", (t) => {
  const rows = [row('µs', [1.004], [2]), row('MiB/s', [1], [2]), LONE];
  const chart = drawChart('A < B', rows);
  for (const text of ['A &#60; B', '1 against 2 µs (them)', '2 × faster', '2 × slower']) {
    t.true(chart.includes(`>${text}<`), text);
  }
  const bars = [...chart.matchAll(/<rect x="(\d+)" y="\d+" width="(\d+)"/g)];
  const peerX = Number(/M(\d+) \d+V/.exec(chart)[1]);
  t.deepEqual(
    bars.map(([, x, width]) => [x - peerX, x - peerX + Number(width)].map(Math.sign)),
    [
      [0, 1],
      [-1, 0],
    ],
  );
  t.is(drawChart('title', [LONE]), undefined);
});
