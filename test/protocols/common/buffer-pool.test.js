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

test('a parked lease is taken over as it is, and only with the same zone, size and access', (t) => {
  const { ia, pz } = open(t);
  const pool = new BufferPool(ia);
  const first = pool.acquire(pz, 4096, READABLE);
  first.block.bytes.fill(7);
  t.is(pool.takeOver(pz, 4096, READABLE), undefined);
  pool.park(first);
  t.is(pool.takeOver(ia.createProtectionZone(), 4096, READABLE), undefined);
  t.is(pool.takeOver(pz, 8192, READABLE), undefined);
  t.is(pool.takeOver(pz, 4096, {}), undefined);
  const second = pool.takeOver(pz, 4096, READABLE);
  t.false(pool.unpark(first));
  pool.release(first);
  t.true(second.region === first.region && second.region.isOpen);
  pool.release(second);
  const third = pool.acquire(ia.createProtectionZone(), 4096, READABLE);
  t.true(third.block === first.block && Buffer.alloc(4096).equals(third.block.bytes));
  pool.release(third);
  pool.close();
});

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
