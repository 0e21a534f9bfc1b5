import test from 'ava';
import fc from 'fast-check';
import { Fifo } from '../../dist/support/fifo.js';
import { WaitQueue } from '../../dist/support/wait-queue.js';
import { range } from '../helpers.js';

test('a WaitQueue behaves as an array does', (t) => {
  const step = fc.constantFrom('push', 'push', 'push', 'shift', 'remove', 'remove', 'at');
  const property = fc.property(fc.array(fc.tuple(step, fc.nat()), { size: 'large' }), (steps) => {
    const queue = new WaitQueue();
    const model = [];
    let next = 0;
    for (const [name, value] of steps) {
      if (name === 'push') {
        queue.push(next);
        model.push(next++);
      } else if (name === 'remove') {
        const item = next - (value % 12);
        const index = model.indexOf(item);
        t.is(queue.remove(item), index >= 0);
        if (index >= 0) model.splice(index, 1);
      } else if (model.length > 0) {
        if (name === 'shift') t.is(queue.shift(), model.shift());
        else t.is(queue.at(value % model.length), model[value % model.length]);
      }
      t.deepEqual([queue.length, ...queue], [model.length, ...model]);
    }
  });
  fc.assert(property, { seed: 1 });
});

/** A queue of `count` items, and the number of steps that its ring has taken. */
function counted(count) {
  const queue = new WaitQueue();
  for (const item of range(count)) queue.push(item);
  const steps = { count: 0 };
  for (const name of ['at', 'push', 'shift']) {
    queue.ring[name] = (argument) => {
      steps.count++;
      return Fifo.prototype[name].call(queue.ring, argument);
    };
  }
  return { queue, steps };
}

const COUNT = 4096;
const orders = {
  'every other item': range(COUNT / 2).map((index) => 2 * index + 1),
  'from the back': range(COUNT).reverse(),
  'in scattered order': range(COUNT).map((index) => (index * 1237) % COUNT),
};

for (const [name, order] of Object.entries(orders)) {
  test(`removing ${name} takes a few steps for each, and keeps few removed items`, (t) => {
    const { queue, steps } = counted(COUNT);
    t.true(order.every((item) => queue.remove(item) && queue.ring.length <= 2 * queue.length + 1));
    t.true(steps.count < 10 * COUNT, `${steps.count} steps`);
  });
}
