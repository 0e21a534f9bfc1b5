import test from 'ava';
import { BufferViews } from '../../dist/support/buffer-views.js';
import { range } from '../helpers.js';

test('an aligned copy keeps every bit, and writes at most up to the next multiple of 8', (t) => {
  const signallingNaN = [1, 0, 0, 0, 0, 0, 0xf0, 0x7f];
  const source = new BufferViews(Uint8Array.from([...range(16), ...signallingNaN, ...range(320)]));
  for (const length of range(300)) {
    const target = new BufferViews(new Uint8Array(400).fill(0xee).subarray(8));
    source.copyAligned(16, length, target, 24);
    t.deepEqual(target.range(24, length), source.range(16, length));
    const untouched = [...target.range(0, 24), ...target.bytes.subarray(24 + ((length + 7) & ~7))];
    t.deepEqual(new Set(untouched), new Set([0xee]));
  }
});
