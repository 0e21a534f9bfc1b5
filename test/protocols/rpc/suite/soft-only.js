/** Checks that depend on no device, and that would take too long on an emulated one. */
import assert from 'node:assert/strict';
import { from } from 'rxjs';
import { expose } from 'udapl/rpc';
import { range, until } from '../../../helpers.js';
import { assertNeverBroke, collect, counter, heldCalls, MiB, settle } from './rig.js';

export default {
  async 'the large inputs of queued calls are fetched only up to 16 MiB'(rig) {
    const moved = rig.meterTraffic();
    const { calls, hold } = heldCalls();
    const measure = ({ length }) => length;
    const { server, client: sender } = await rig.open({ hold, measure }, { concurrency: 16 });
    const blocker = await rig.client(server);
    const held = range(16).map(() => blocker.call('hold'));
    await until(() => calls.length === 16);
    const input = new Uint8Array(6 * MiB);
    const results = range(8).map(() => sender.call('measure', input));
    await until(() => moved() > 17.9 * MiB);
    for (let i = 0; i < 20; i++) await collect(sender.stream('echo'));
    assert.equal(Math.round(moved() / MiB), 18);
    for (const { resolve } of calls) resolve();
    assert.deepEqual(await Promise.all(results), range(8).fill(6 * MiB));
    await Promise.all(held);
  },

  async 'large items that nobody has taken stop at 16 MiB, whatever the window'(rig) {
    const source = counter(12, () => new Uint8Array(6 * MiB));
    const { client } = await rig.open({ large: () => source });
    const iterator = client.stream('large');
    await iterator.next();
    // One has been taken, three have arrived, and one is on offer.
    await until(() => source.pulled >= 5);
    for (let i = 0; i < 10; i++) await settle(client);
    assert.equal(source.pulled, 5);
    assert.equal((await collect(iterator)).length, 11);
  },

  async "an Observable's buffer holds 1024 items, and 16 MiB"(rig) {
    const { client } = await rig.open({ burst: ([count, item]) => from(range(count).fill(item)) });
    const options = { window: 1, overflow: 'drop-newest' };
    const countOf = async (input) => (await collect(client.stream('burst', input, options))).length;
    assert.equal(await countOf([2000, 0]), 1 + 1024);
    assert.equal(await countOf([40, 'x'.repeat(MiB - 100)]), 1 + 16);
  },

  async 'a value with more handles than a peer may hold fails alone'(rig) {
    const handles = range(16_385).map(() => expose(new ArrayBuffer(0)));
    const { client } = await rig.open({ get: ([start, end]) => handles.slice(start, end) });
    const FULL = { code: 'DAT_INSUFFICIENT_RESOURCES' };
    await assert.rejects(client.call('get', [0]), FULL);
    const held = await client.call('get', [1]);
    await assert.rejects(client.call('get', [0, 1]), FULL);
    held[0].release();
    assert.equal((await client.call('get', [0, 1])).length, 1);
    for (const remote of held) remote.release();
    await assertNeverBroke(rig, client);
  },

  async 'servers, clients and calls keep a process alive as the manual says'(rig) {
    const { status, line } = rig.start('references');
    assert.deepEqual([await line(), await status], ['done', 0]);
  },
};
