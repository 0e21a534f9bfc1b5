import test from 'ava';
import { BufferPool } from '../../../dist/protocols/common/buffer-pool.js';
import { open } from '../../dat/helpers.js';
import { range } from '../../helpers.js';

const SIZE = 1 << 20;
const READABLE = { access: ['remote-read'] };

for (const links of [['shm'], ['tcp']]) {
  for (const dirty of [5000, 300_001, SIZE]) {
    test(`${links}: the next lease has the same buffer, without ${dirty} old bytes`, (t) => {
      const { ia, pz } = open(t, { links });
      const pool = new BufferPool(ia);
      const first = pool.acquire(pz, SIZE, READABLE);
      first.block.bytes.fill(7, 0, (first.dirty = dirty));
      pool.release(first);
      const second = pool.acquire(ia.createProtectionZone(), SIZE, READABLE);
      t.true(second.block === first.block);
      t.false(first.region.isOpen);
      t.true(Buffer.alloc(SIZE).equals(second.block.bytes));
      pool.release(second);
      pool.close();
    });
  }
}

test('connections that take turns share a bounded number of buffers', (t) => {
  const { ia, pz } = open(t);
  const pool = new BufferPool(ia);
  const leases = range(200).map(() => {
    const lease = pool.acquire(pz, 4096);
    pool.park(lease);
    return lease;
  });
  t.is(new Set(leases.map(({ block }) => block)).size, 33);
  t.deepEqual([pool.unpark(leases[0]), pool.unpark(leases[199])], [false, true]);
  for (const lease of leases) pool.release(lease);
  t.is(ia.resources()['local-region'], 0);
  pool.close();
});
