import assert from 'node:assert/strict';
import { expose } from 'udapl/rpc';
import { pattern, until } from '../../../helpers.js';
import { assertBytes, KiB, MiB, STALE } from './rig.js';

/** Only there to name a hang. */
const BLOCK_LIMIT_MS = 100_000;

export default {
  async 'a revocation outlasts holders that are stopped, idle or in mid-write'(rig) {
    const server = await rig.serve({
      get: (index) => handles[index],
      who: (_, { peer }) => peer.port,
    });
    const memory = [pattern(64 * KiB), rig.own(server.allocate(8 * MiB)).bytes];
    const handles = memory.map((bytes) => expose(bytes, { access: ['read', 'write'] }));
    const { child, status, line } = rig.start('stoppedHolders', server.port);
    assert.equal(await line(), 'stopping');
    const before = rig.regions;
    await Promise.all(handles.map((handle) => handle.revoke()));
    assert.ok(rig.regions <= before - 2);
    for (const bytes of memory) bytes.fill(7);
    child.kill('SIGCONT');

    const { idle, busy } = JSON.parse(await line());
    assert.deepEqual(idle, { codes: [STALE.code, STALE.code], hasReconnected: false });
    assert.match(busy, /^DAT_(INVALID_HANDLE|CONNECTION_EVENT_BROKEN)$/);
    assert.equal(await status, 0);
    for (const bytes of memory) assertBytes(bytes, new Uint8Array(bytes.length).fill(7));
  },

  async "allocated memory is read and written while its owner's thread is blocked"(rig) {
    const server = await rig.serve({ get: () => handle });
    const { bytes } = rig.own(server.allocate(128 * KiB));
    const handle = expose(bytes, { access: ['read', 'write'] });
    const { status, line } = rig.start('copyHalf', server.port);
    assert.equal(await line(), 'ready');

    // The child waits for a first byte, copies the first half to the second, and so sets the last.
    const half = pattern(64 * KiB, 1);
    bytes.set(half.subarray(1), 1);
    Atomics.store(bytes, 0, half[0]);
    const isCopied = () => Atomics.load(bytes, bytes.length - 1) !== 0;
    if (rig.link === 'tcp') await until(isCopied);
    const cell = new Int32Array(new SharedArrayBuffer(4));
    for (let ms = 0; !isCopied() && ms < BLOCK_LIMIT_MS; ms += 5) Atomics.wait(cell, 0, 0, 5);
    assert.ok(isCopied());
    assert.equal(await status, 0);
    assertBytes(bytes.subarray(half.length), half);
  },
};
