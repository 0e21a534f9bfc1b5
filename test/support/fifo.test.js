import test from 'ava';
import fc from 'fast-check';
import { Fifo } from '../../dist/support/fifo.js';

test('a Fifo behaves as an array does', (t) => {
  const steps = fc.array(fc.tuple(fc.constantFrom('push', 'push', 'shift', 'remove'), fc.nat(20)), {
    size: 'large',
  });
  const property = fc.property(steps, (list) => {
    const fifo = new Fifo();
    const model = [];
    for (const [step, value] of list) {
      if (step === 'push') {
        fifo.push(value);
        model.push(value);
      } else if (step === 'remove') {
        const index = model.indexOf(value);
        if (fifo.remove(value) !== index >= 0) return false;
        if (index >= 0) model.splice(index, 1);
      } else if (model.length > 0 && fifo.shift() !== model.shift()) return false;
    }
    return fifo.length === model.length && model.every((value) => fifo.shift() === value);
  });
  t.notThrows(() => fc.assert(property, { seed: 1 }));
});
