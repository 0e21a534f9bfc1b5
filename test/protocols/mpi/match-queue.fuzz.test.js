import test from 'ava';
import fc from 'fast-check';
import { MatchQueue } from '../../../dist/protocols/mpi/match-queue.js';
import { fuzzSettings } from '../../fuzz-settings.js';
import { range } from '../../helpers.js';

const ANY = -1;
const exact = fc.record({ from: fc.nat(3), tag: fc.oneof(fc.nat(9), fc.constant(2 ** 31 - 1)) });
const wild = fc.record({
  from: fc.integer({ min: ANY, max: 3 }),
  tag: fc.integer({ min: ANY, max: 9 }),
});
const matches = (pattern, message) =>
  ['from', 'tag'].every((field) => [ANY, message[field]].includes(pattern[field]));

for (const [holds, entries, searches] of [
  ['receives', wild, exact],
  ['messages', exact, wild],
]) {
  test(`a queue of ${holds} finds what a search from its head would`, (t) => {
    let indexed = 0;
    const step = fc.oneof(
      { arbitrary: fc.record({ push: entries }), weight: 3 },
      { arbitrary: fc.record({ take: searches }), weight: 2 },
      fc.record({ withdraw: fc.nat() }),
    );
    const property = fc.property(fc.array(step, { maxLength: 300, size: 'max' }), (steps) => {
      const [queue, model] = [new MatchQueue(holds), []];
      return steps.every(({ push, take, withdraw }) => {
        if (push) return (queue.push(model[model.push({ ...push }) - 1]), true);
        const fits = (entry) =>
          holds === 'receives' ? matches(entry, take) : matches(take, entry);
        const entry = take ? model.find(fits) : model[withdraw % model.length];
        if (take && queue.find(take.from, take.tag) !== entry) return false;
        if (queue.index !== undefined) indexed++;
        if (entry !== undefined) queue.remove(...model.splice(model.indexOf(entry), 1));
        return true;
      });
    });
    fc.assert(property, fuzzSettings(100));
    t.true(indexed > 0);
  });

  test(`${holds} that are taken last first cost a constant number of comparisons each`, (t) => {
    const queue = new MatchQueue(holds);
    const count = 2000;
    let reads = 0;
    for (const tag of range(count)) {
      queue.push(Object.defineProperty({ tag }, 'from', { get: () => (reads++, 1) }));
    }
    for (const tag of range(count).reverse()) queue.remove(queue.find(1, tag));
    t.true(reads < 20 * count, `${reads} reads`);
  });
}
