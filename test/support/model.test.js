/** The containers, each against an array. */
import test from 'ava';
import fc from 'fast-check';
import { Fifo } from '../../dist/support/fifo.js';
import { LinkedList } from '../../dist/support/linked-list.js';
import { WaitQueue } from '../../dist/support/wait-queue.js';
import { fuzzSettings } from '../fuzz-settings.js';
import { range } from '../helpers.js';

/** Calls `run` with random lists of steps, each a name and a number. */
function forSteps(names, run) {
  const steps = fc.array(fc.tuple(fc.constantFrom(...names), fc.nat()), { size: 'large' });
  fc.assert(fc.property(steps, run), fuzzSettings(30));
}

/** Returns whether the item was in the array. */
function removeFrom(array, item) {
  const index = array.indexOf(item);
  if (index >= 0) array.splice(index, 1);
  return index >= 0;
}

test('a Fifo behaves as an array does', (t) => {
  forSteps(['push', 'push', 'push', 'shift', 'pop'], (steps) => {
    const fifo = new Fifo();
    const model = [];
    for (const [name, value] of steps) {
      const item = value % 20;
      if (name === 'push') {
        fifo.push(item);
        model.push(item);
      } else if (model.length > 0) t.is(fifo[name](), model[name]());
    }
    t.deepEqual([fifo.length, ...fifo], [model.length, ...model]);
  });
});

test('a WaitQueue behaves as an array does', (t) => {
  forSteps(['push', 'push', 'push', 'shift', 'remove', 'remove', 'at'], (steps) => {
    const queue = new WaitQueue();
    const model = [];
    let next = 0;
    for (const [name, value] of steps) {
      if (name === 'push') {
        queue.push(next);
        model.push(next++);
      } else if (name === 'remove') {
        const item = next - (value % 12);
        t.is(queue.remove(item), removeFrom(model, item));
      } else if (model.length > 0) {
        if (name === 'shift') t.is(queue.shift(), model.shift());
        else t.is(queue.at(value % model.length), model[value % model.length]);
      }
      t.is(`${queue.length}: ${[...queue]}`, `${model.length}: ${model}`);
    }
  });
});

test('a LinkedList behaves as an array does', (t) => {
  const ids = (items) => items.map(({ id }) => id);
  forSteps(['push', 'push', 'unshift', 'shift', 'remove', 'extract'], (steps) => {
    const items = range(12).map((id) => ({ id, next: undefined, previous: undefined }));
    const list = new LinkedList();
    let model = [];
    for (const [name, value] of steps) {
      const item = items[value % items.length];
      t.is(list.has(item), model.includes(item));
      if (name === 'shift') t.is(list.shift(), model.shift());
      else if (name === 'remove') {
        if (removeFrom(model, item)) list.remove(item);
      } else if (name === 'extract') {
        const matches = ({ id }) => id % 5 === value % 5;
        t.deepEqual(ids(list.extract(matches)), ids(model.filter(matches)));
        model = model.filter((each) => !matches(each));
      } else if (!model.includes(item)) {
        list[name](item);
        model[name](item);
      }
    }
    t.deepEqual(ids(list.extract(() => true)), ids(model));
    t.true(items.every(({ next, previous }) => next === undefined && previous === undefined));
  });
});

/** Counts the calls that `run` makes on any Fifo, which is what a WaitQueue stores its items in. */
function countFifoCalls(run) {
  const { at, push, shift } = Fifo.prototype;
  const counted = { calls: 0, fifo: undefined };
  for (const method of [at, push, shift]) {
    Fifo.prototype[method.name] = function (argument) {
      counted.calls++;
      counted.fifo = this;
      return method.call(this, argument);
    };
  }
  try {
    run(counted);
  } finally {
    Object.assign(Fifo.prototype, { at, push, shift });
  }
  return counted.calls;
}

const COUNT = 4096;
const ORDERS = {
  'every other item': range(COUNT / 2).map((index) => 2 * index + 1),
  'from the back': range(COUNT).reverse(),
  'in scattered order': range(COUNT).map((index) => (index * 1237) % COUNT),
};

for (const [name, order] of Object.entries(ORDERS)) {
  test(`a WaitQueue removes ${name} in a few steps each, and keeps few removed items`, (t) => {
    const queue = new WaitQueue();
    for (const item of range(COUNT)) queue.push(item);
    const calls = countFifoCalls((counted) => {
      const isSmall = () => counted.fifo.length <= 2 * queue.length + 1;
      t.true(order.every((item) => queue.remove(item) && isSmall()));
    });
    t.true(calls < 10 * COUNT, `${calls} steps`);
  });
}
