import assert from 'node:assert/strict';
import { setFlagsFromString } from 'node:v8';
import { runInNewContext } from 'node:vm';
import { of } from 'rxjs';
import { expose } from 'udapl/rpc';
import { pattern, range, until } from '../../../helpers.js';
import { detach, detached } from '../../../hostile.js';
import {
  ABORTED,
  assertBytes,
  assertNeverBroke,
  BAD,
  collect,
  echo,
  heldCalls,
  KiB,
  MiB,
  settle,
  STALE,
  TIMED_OUT,
  TOO_LONG,
} from './rig.js';

const READ_WRITE = { access: ['read', 'write'] };
const FORBIDDEN = { code: 'DAT_PRIVILEGES_VIOLATION' };

function collectGarbage() {
  setFlagsFromString('--expose-gc');
  runInNewContext('gc')();
}

/** Exposes memory at a server, and gets its handle at a client. */
async function share(rig, memory, options) {
  const handle = expose(memory, options);
  const { server, client } = await rig.open({ get: () => handle });
  return { server, client, handle, remote: await client.call('get') };
}

export default {
  async 'remote memory is read and written at byte offsets, and in ranges'(rig) {
    const whole = pattern(100 * KiB).slice();
    const memory = new Float32Array(whole.buffer, 64, 20 * KiB);
    const bytes = whole.subarray(64, 64 + memory.byteLength);
    const { remote } = await share(rig, memory, READ_WRITE);
    assert.deepEqual([remote.byteLength, remote.access], [80 * KiB, ['read', 'write']]);
    assertBytes(await remote.read(), bytes);
    assertBytes(await remote.read({ offset: 80 * KiB - 3 }), bytes.subarray(-3));
    assertBytes(await remote.read({ offset: 5, length: 7 }), bytes.subarray(5, 12));

    await remote.write(Float32Array.of(9), { offset: 4 });
    const ranges = [400, 40].map((offset) => ({ offset, length: 4 }));
    await remote.write(Float32Array.of(1.5, 2.5), { ranges });
    const into = new Float32Array(3);
    const read = await remote.read({ ranges: [...ranges, { offset: 4, length: 4 }], into });
    assert.deepEqual([[...into], read.buffer === into.buffer], [[1.5, 2.5, 9], true]);
    assert.deepEqual([memory[1], memory[10], memory[100]], [9, 2.5, 1.5]);
  },

  async 'a list of ranges may be reused at once, and exposed memory stays with its owner'(rig) {
    const memory = pattern(100).slice();
    const { remote } = await share(rig, memory);
    const ranges = [{ offset: 0, length: 1 }];
    const readAt = (offset) => ((ranges[0].offset = offset), remote.read({ ranges }));
    // The first reads wait for the frames that may have arrived, and the next do not.
    for (let round = 0; round < 2; round++) {
      assert.equal((await Promise.all([3, 5, 8].map(readAt))).join(), '3,5,8');
    }
    try {
      detach(memory);
    } catch (error) {
      assert.equal(error.name, 'DataCloneError');
    }
    assertBytes(memory, pattern(100));
  },

  async 'a long transfer reports progress, and can be aborted or time out'(rig) {
    const memory = pattern(7 * MiB).slice();
    const { client, remote } = await share(rig, memory, READ_WRITE);
    const steps = [0];
    const onProgress = (done, total) => {
      assert.ok(total === memory.length && done > steps.at(-1) && done - steps.at(-1) <= 2 * MiB);
      steps.push(done);
    };
    assertBytes(await remote.read({ onProgress }), memory);
    assert.equal(steps.at(-1), memory.length);

    const controller = new AbortController();
    const { signal } = controller;
    const ones = new Uint8Array(memory.length).fill(255);
    const aborted = remote.write(ones, { signal, onProgress: () => controller.abort('enough') });
    await assert.rejects(aborted, { ...ABORTED, cause: 'enough' });
    await assert.rejects(remote.read({ signal }), ABORTED);
    const ranges = range(50).map(() => ({ offset: 0, length: memory.length }));
    await assert.rejects(remote.read({ ranges, timeout: 0 }), TIMED_OUT);
    await remote.read({ length: 1 });
    assert.deepEqual([memory[0], memory.at(-1)], [255, (memory.length - 1) % 251]);
    await assertNeverBroke(rig, client);
  },

  async 'a bad range, a missing right or a bad argument fails that access alone'(rig) {
    const memory = [pattern(100), new Uint8Array(4), new ArrayBuffer(0)];
    const handles = memory.map((each, i) => expose(each, i === 1 ? { access: ['write'] } : {}));
    const { client } = await rig.open({ get: () => handles });
    const [readable, writable, empty] = await client.call('get');
    const good = readable.read();
    const outside = [{ offset: 100, length: 1 }];
    for (const options of [{ offset: 101 }, { length: 101 }, { ranges: outside }]) {
      await assert.rejects(readable.read(options), TOO_LONG);
    }
    await assert.rejects(writable.write(pattern(4), { offset: 1 }), TOO_LONG);
    await assert.rejects(readable.write(pattern(1)), FORBIDDEN);
    await assert.rejects(writable.read(), FORBIDDEN);
    for (const options of [null, { offset: -1 }, { into: 'x' }, { timeout: -1 }, { size: 1 }]) {
      await assert.rejects(readable.read(options), BAD);
    }
    await assert.rejects(writable.write('text'), BAD);
    assertBytes(await good, pattern(100));
    assertBytes(await empty.read(), pattern(0));
    await writable.write(pattern(4, 1));
    await assertNeverBroke(rig, client);
    assert.deepEqual(memory.slice(0, 2), [pattern(100), pattern(4, 1)]);

    for (const bad of [undefined, 'text', [1], detached(Uint8Array, 8)]) {
      assert.throws(() => expose(bad), BAD);
    }
    for (const access of [[], ['atomic'], 'read']) {
      assert.throws(() => expose(pattern(1), { access }), BAD);
    }
    await assert.rejects(client.call('echo', { readable }), { ...BAD, message: /passed on/ });
  },

  async 'a handle may be anywhere in a result, an item or an input'(rig) {
    const handles = range(3).map((seed) => expose(pattern(50, seed)));
    const value = { first: handles[0], map: new Map([[1, [handles[1], handles[0]]]]) };
    const large = { padding: pattern(20_000), last: handles[2] };
    const { client } = await rig.open({
      items: () => of(value, large),
      async copy({ from, to }) {
        await to.write(await from.read());
      },
    });
    const [{ first, map }, { last }] = await collect(client.stream('items'));
    const [second, again] = map.get(1);
    assert.equal(again, first);
    for (const [seed, remote] of [first, second, last].entries()) {
      assertBytes(await remote.read(), pattern(50, seed));
    }
    const target = new Uint8Array(new SharedArrayBuffer(50));
    const to = expose(target.buffer, { access: ['write'] });
    await client.call('copy', { from: handles[1], to });
    assertBytes(target, pattern(50, 1));
    await to.revoke();
    await assert.rejects(client.call('copy', { from: handles[1], to }), STALE);
  },

  async 'a revoked handle fails at every holder, whose connections live on'(rig) {
    const { server, client, handle, remote } = await share(rig, pattern(100), READ_WRITE);
    const other = await rig.client(server);
    const remotes = [remote, await client.call('get'), await other.call('get')];
    const before = rig.regions;
    const revoked = Promise.all([handle.revoke(), handle[Symbol.asyncDispose]()]);
    await Promise.all([settle(client), settle(other)]);
    assert.equal(rig.regions, before - 2, 'holders that answer are not waited for');
    await revoked;
    for (const stale of [...remotes, await client.call('get')]) {
      await assert.rejects(stale.read(), STALE);
      await assert.rejects(stale.write(pattern(1)), STALE);
    }
    await expose(pattern(1)).revoke();
    await assertNeverBroke(rig, client);
  },

  async 'a revocation in mid-transfer stops it, and nothing moves afterwards'(rig) {
    const size = 64 * MiB;
    const memory = new Uint8Array(rig.isEmulated ? 8 * MiB : size);
    let handle;
    const { client } = await rig.open({ get: () => (handle = expose(memory, READ_WRITE)) });
    const ranges = range(size / memory.length).map(() => ({ offset: 0, length: memory.length }));
    const local = new Uint8Array(size);
    for (const isWrite of [false, true]) {
      const remote = await client.call('get');
      let revoked;
      const onProgress = () => (revoked ??= handle.revoke().then(() => memory.fill(7)));
      const transfer = isWrite
        ? remote.write(local, { ranges, onProgress })
        : remote.read({ ranges, onProgress, into: local });
      const queued = remote.read({ signal: new AbortController().signal });
      await Promise.all([assert.rejects(transfer, STALE), assert.rejects(queued, STALE)]);
      await revoked;
      await assertNeverBroke(rig, client);
      assert.equal(Buffer.from(local.buffer).indexOf(7), -1);
      assert.equal(Buffer.from(memory.buffer).indexOf(0), -1);
    }
  },

  async 'reads that race with revocations get the right bytes, or a stale handle'(rig) {
    let current;
    const { client } = await rig.open({
      get(seed) {
        const memory = pattern(20_000, seed);
        current = { memory, handle: expose(memory) };
        return current.handle;
      },
    });
    for (const seed of range(rig.isEmulated ? 5 : 200)) {
      const remote = await client.call('get', seed);
      const { handle, memory } = current;
      const readUntilStale = async () => {
        for (;;) assertBytes(await remote.read(), pattern(20_000, seed));
      };
      const readers = range(3).map(() => assert.rejects(readUntilStale(), STALE));
      for (let i = 0; i < seed % 3; i++) await client.call('echo');
      await handle.revoke();
      memory.fill(0);
      await Promise.all(readers);
    }
    await assertNeverBroke(rig, client);
  },

  async 'a handle costs one registration, until every copy has been released'(rig) {
    const handle = expose(pattern(100));
    const { client } = await rig.open({ get: () => handle });
    const remote = await client.call('get');
    await remote.read();
    const held = rig.regions;
    const copies = await Promise.all(range(5).map(() => client.call('get')));
    for (const copy of copies) for (const i of range(2)) copy[i ? Symbol.dispose : 'release']();
    await assert.rejects(copies[0].read(), STALE);
    await settle(client);
    assert.equal(rig.regions, held);

    const lastRead = remote.read();
    remote.release();
    assertBytes(await lastRead, pattern(100));
    await until(() => rig.regions < held);

    // This release crosses the next grant.
    const first = await client.call('get');
    const second = client.call('get');
    first.release();
    assertBytes(await (await second).read(), pattern(100));
    await assertNeverBroke(rig, client);
  },

  async 'a handle is released when it is collected, or its value is not wanted'(rig) {
    const { calls, hold } = heldCalls();
    const { client } = await rig.open({ hold, get: () => expose(pattern(100)) });
    await settle(client);
    const before = rig.regions;
    const kept = await client.call('get');
    await Promise.all(range(5).map(() => client.call('get').then(() => undefined)));
    await until(() => (collectGarbage(), rig.regions === before + 1), 10);

    for (const padding of [undefined, pattern(20_000)]) {
      const controller = new AbortController();
      const call = client.call('hold', 0, { signal: controller.signal });
      await until(() => calls.length === 1);
      calls.pop().resolve([expose(pattern(100)), padding]);
      await Promise.resolve();
      controller.abort();
      await assert.rejects(call, ABORTED);
      await settle(client);
      assert.equal(rig.regions, before + 1);
    }
    assertBytes(await kept.read(), pattern(100));
  },

  async 'a handle is released when its peer leaves, and does not survive a reconnection'(rig) {
    const { server, client, handle, remote } = await share(rig, pattern(100));
    const leaver = await rig.client(server);
    const left = await leaver.call('get');
    const before = rig.regions;
    await leaver.close();
    await assert.rejects(left.read(), STALE);
    await until(() => rig.adapter.resources().endpoint === 2);
    assert.ok(rig.regions < before);
    assertBytes(await remote.read(), pattern(100));

    await server.close();
    await until(() => !client.isConnected);
    await rig.serve({ echo, get: () => handle }, { port: server.port });
    const fresh = await client.call('get');
    await assert.rejects(remote.read(), STALE);
    assertBytes(await fresh.read(), pattern(100));
  },
};
