import assert from 'node:assert/strict';
import type { LocalMemoryRegion } from '../../../dat/index.js';
import type { Case, Script } from '../case.js';
import {
  assertZeros,
  expectEnd,
  expectEvents,
  expectAccessError,
  INVALID_PARAMETER,
  range,
  READ_WRITE,
  slot,
} from '../checks.js';

const WIDE = 0x8102_0304_f506_0708n;
const ADDS = 50;

const wordsOf = ({ bytes }: LocalMemoryRegion): bigint[] => [
  ...new BigUint64Array(bytes.slice().buffer),
];

/**
 * A server script that opens the middle of three 64-bit words to atomics. The word starts as
 * `before` and must end as `after`, with its neighbours unchanged.
 */
const holding =
  (before: bigint, after: bigint, connections = 1): Script =>
  async (side) => {
    for (let count = 0; count < connections; count++) await side.establish();
    const memory = side.zeros(24, { access: ['remote-atomic'] });
    memory.bytes.set(new Uint8Array(BigUint64Array.of(before).buffer), 8);
    side.oobSendRemote(memory.remote(8));
    await side.barrier();
    assert.deepEqual(wordsOf(memory), [0n, after, 0n]);
  };

export const atomics: Case[] = [
  {
    name: 'fetch-add gives the old value, carries and wraps in 64 bits',
    needs: ['atomics'],
    async client(side) {
      const ep = await side.establish();
      const result = side.zeros(8);
      const remote = await side.oobReceiveRemote();
      await assert.rejects(ep.fetchAdd(result, remote.slice(4), 1), INVALID_PARAMETER);
      assert.equal((await ep.fetchAdd(result, remote, 0xffff_ffff)).value, WIDE);
      assert.equal((await ep.fetchAdd(result, remote, -1)).value, WIDE + 0xffff_ffffn);
      assert.equal((await ep.fetchAdd(result, remote, 2n ** 63n)).value, WIDE + 0xffff_fffen);
      assert.equal(ep.counters().atomics, 3);
      await side.barrier();
    },
    server: holding(WIDE, WIDE + 0xffff_fffen - 2n ** 63n),
  },
  {
    name: 'compare-swap swaps only if all 64 bits are equal',
    needs: ['atomics'],
    async client(side) {
      const { ep, evd } = side.posting();
      await side.establish(ep);
      const results = side.zeros(24);
      const remote = await side.oobReceiveRemote();
      ep.postCompareSwap(slot(results, 0), remote, WIDE ^ (1n << 40n), 1);
      ep.postCompareSwap(slot(results, 1), remote, WIDE, 2);
      ep.postFetchAdd(slot(results, 2), remote, 1);
      await expectEvents(evd, [
        'compare-swap success',
        'compare-swap success',
        'fetch-add success',
      ]);
      assert.deepEqual(wordsOf(results), [WIDE, WIDE, 2n]);
      assert.equal((await ep.compareSwap(slot(results, 0), remote, 3, WIDE + 1n)).value, 3n);
      await side.barrier();
    },
    server: holding(WIDE, WIDE + 1n),
  },
  {
    name: 'adds from several connections at once each see a different value',
    needs: ['atomics'],
    async client(side) {
      const endpoints = [await side.establish(), await side.establish(), await side.establish()];
      const results = side.zeros(3 * ADDS * 8);
      const remote = await side.oobReceiveRemote();
      await Promise.all(
        range(3 * ADDS).map((n) => endpoints[n % 3].fetchAdd(slot(results, n), remote, 1)),
      );
      assert.deepEqual(
        wordsOf(results)
          .map(Number)
          .sort((a, b) => a - b),
        range(3 * ADDS),
      );
      await side.barrier();
    },
    server: holding(0n, BigInt(3 * ADDS), 3),
  },
  {
    name: 'the rights to read and write do not allow them',
    needs: ['atomics'],
    async client(side) {
      const ep = await side.establish();
      await expectAccessError(ep, ep.fetchAdd(side.zeros(8), await side.oobReceiveRemote(), 1));
    },
    async server(side) {
      const ep = await side.establish();
      const memory = side.zeros(8, READ_WRITE);
      side.oobSendRemote(memory.remote());
      await expectEnd(ep);
      assertZeros(memory.bytes);
    },
  },
];
