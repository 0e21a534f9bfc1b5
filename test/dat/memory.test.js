import { spawn } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { fileURLToPath } from 'node:url';
import test from 'ava';
import { RemoteSegment } from 'udapl';
import { injectFault } from 'udapl/testing';
import { quickOrFull } from '../matrix.js';
import { forkDuringWrites } from './forks.js';
import { open, pair, runProgram } from './helpers.js';

test('a view that outlives its region stays safe to touch', (t) => {
  const lmr = open(t).pz.allocate(8192);
  const view = lmr.bytes.fill(7);
  const segment = lmr.segment(0, 8);
  lmr.close();
  t.true(view.every((byte) => byte === 0));
  t.notThrows(() => view.fill(1));
  t.throws(() => lmr.bytes, { code: 'DAT_INVALID_HANDLE' });
  t.throws(() => segment.bytes, { code: 'DAT_INVALID_HANDLE' });
});

test('allocated memory lives until the last region over any part of it closes', (t) => {
  const { pz } = open(t);
  const first = pz.allocate(8192);
  const view = first.bytes.fill(7);
  const part = pz.register(view.subarray(100, 104));
  first.close();
  t.deepEqual([...part.bytes], [7, 7, 7, 7]);
  part.close();
  t.is(view[100], 0);
  t.throws(() => pz.register(view), { code: 'DAT_INVALID_HANDLE' });
});

test('memory that could vanish is refused', (t) => {
  const { pz } = open(t);
  const resizable = new ArrayBuffer(8, { maxByteLength: 16 });
  t.throws(() => pz.register(resizable), { message: /resizable/ });
  t.throws(() => pz.register(new Uint8Array(resizable)), { message: /resizable/ });
  const detached = new ArrayBuffer(8);
  const view = new DataView(detached);
  structuredClone(detached, { transfer: [detached] });
  t.throws(() => pz.register(detached), { message: /detached/ });
  t.throws(() => pz.register(view), { message: /detached/ });
  t.throws(() => pz.register('text'), { code: 'DAT_INVALID_PARAMETER' });
});

for (const length of [512, 65536])
  test(`registered memory cannot be transferred away: ${length} doubles`, (t) => {
    const array = new Float64Array(length);
    const lmr = open(t).pz.register(array);
    try {
      structuredClone(array.buffer, { transfer: [array.buffer] });
    } catch {
      // Newer versions of Node throw where older ones copy.
    }
    array[0] = 1;
    t.is(lmr.bytes[7], 0x3f);
  });

test('allocated memory cannot be transferred away', (t) => {
  const lmr = open(t).pz.allocate(4096);
  try {
    structuredClone(lmr.bytes.buffer, { transfer: [lmr.bytes.buffer] });
  } catch {
    // Newer versions of Node throw where older ones copy.
  }
  t.is(lmr.bytes.length, 4096);
});

test('a buffer that is detached all the same is never touched again', async (t) => {
  const { pz, a, b } = await pair(t);
  const array = new Uint8Array(1 << 20);
  const lmr = pz.register(array);
  const received = b.ep.receive(lmr);
  try {
    new ReadableStream({ type: 'bytes', start: (controller) => controller.enqueue(array) });
  } catch {
    // Newer versions of Node refuse.
  }
  const sent = a.ep.send(a.lmr);
  if (array.length > 0) {
    t.is((await received).length, 4096);
    return;
  }
  await t.throwsAsync(received, { code: 'DAT_DTO_ERR_LOCAL_PROTECTION' });
  await t.throwsAsync(sent);
  t.throws(() => b.ep.postSend(lmr), { code: 'DAT_INVALID_STATE', message: /detached/ });
});

for (const link of ['shm', 'tcp']) {
  test(`${link}: WebAssembly memory can grow, and a peer's write then fails`, async (t) => {
    const { pz, a } = await pair(t, {}, { links: [link] });
    const memory = new WebAssembly.Memory({ initial: 1 });
    const remote = pz.register(memory.buffer, { access: ['remote-write'] }).remote();
    a.lmr.bytes.fill(1);
    await a.ep.write(a.lmr, remote);
    memory.grow(1);
    a.lmr.bytes.fill(2);
    await t.throwsAsync(a.ep.write(a.lmr, remote), { code: 'DAT_DTO_ERR_REMOTE_ACCESS' });
    t.is(new Uint8Array(memory.buffer)[0], 1);
  });

  test(`${link}: children that start during transfers harm nothing and inherit nothing`, async (t) => {
    const { ia, pz, a } = await pair(t, {}, { links: [link] });
    ia.listen();
    pz.allocateShared(randomUUID(), 64);
    await t.notThrowsAsync(forkDuringWrites(a.ep, quickOrFull(2, 50)));
  });
}

for (const link of quickOrFull(['shm'], ['shm', 'tcp'])) {
  test(`${link}: what has been closed is left to the collector`, async (t) => {
    const result = await runProgram('let-go', [link], { flags: ['--expose-gc'] });
    t.deepEqual(result, { status: 0, stdout: '', stderr: '' });
  });
}

test('posted memory survives the collector', async (t) => {
  const result = await runProgram('collected', [], { flags: ['--expose-gc'] });
  t.like(result, { status: 0, stdout: 'intact released' });
});

test('processes share pages by cookie, and a killed last holder leaves nothing', async (t) => {
  const { pz } = open(t);
  const cookie = randomUUID();
  const program = fileURLToPath(new URL('programs/share.js', import.meta.url));
  const holders = quickOrFull([0], [0, 1, 2]).map((index) => {
    const stdio = ['pipe', 'pipe', 'inherit'];
    const child = spawn(process.execPath, [program, cookie, String(index)], { stdio });
    t.teardown(() => child.kill('SIGKILL'));
    return child;
  });
  await Promise.all(holders.map((child) => once(child.stdout, 'data')));

  t.throws(() => pz.allocateShared(cookie, 8192), { message: /size must be 4096/ });
  const lmr = pz.allocateShared(cookie, 4096);
  t.deepEqual([...lmr.bytes.subarray(0, 4)], quickOrFull([1, 0, 0, 0], [1, 2, 3, 0]));
  lmr.close();

  await Promise.all(holders.map((child) => child.kill('SIGKILL') && once(child, 'exit')));
  t.true(pz.allocateShared(cookie, 8192).bytes.every((byte) => byte === 0));
});

test('a cookie is 40 raw bytes, not a string that ends at a zero', (t) => {
  const { pz } = open(t);
  const cookie = Buffer.concat([Buffer.alloc(4), Buffer.from(randomUUID())]);
  pz.allocateShared(cookie, 64).bytes[0] = 9;
  t.is(pz.allocateShared(Uint8Array.from(cookie), 64).bytes[0], 9);
  cookie[39]++;
  t.is(pz.allocateShared(cookie, 64).bytes[0], 0);
  t.throws(() => pz.allocateShared(cookie.subarray(1), 64), { message: /exactly 40 bytes/ });
});

for (const link of ['shm', 'tcp']) {
  test(`${link}: a bind can be longer than any message`, async (t) => {
    const { ia, pz, a, b } = await pair(t, {}, { links: [link] });
    const last = ia.attributes.maxMessageSize + 8;
    const huge = pz.allocate(last + 1);
    huge.bytes[last] = 7;
    const segment = huge.segment(0, last + 1);
    const remote = await pz.createRemoteRegion().bind(a.ep, segment);
    // The send gets the bind's slot, which must not take the segment for checked.
    t.throws(() => a.ep.postSend(segment), { code: 'DAT_LENGTH_ERROR' });
    t.throws(() => a.ep.postReceive(segment), { code: 'DAT_LENGTH_ERROR' });
    await b.ep.read(b.lmr.segment(0, 1), remote.slice(last));
    t.is(b.lmr.bytes[0], 7);
  });
}

test('a read that times out keeps its region open until the target has answered', async (t) => {
  const { ia, pz } = open(t, { links: ['tcp'] });
  const ep = pz.createEndpoint();
  const sink = pz.allocate(16);
  const point = ia.listen();
  const program = fileURLToPath(new URL('programs/blocked-target.js', import.meta.url));
  const target = spawn(process.execPath, [program, point.port], {
    stdio: ['pipe', 'pipe', 'inherit'],
  });
  t.teardown(() => target.kill('SIGKILL'));
  const blocked = once(target.stdout, 'data');
  const offered = ep.receive(sink);
  point.requests$.subscribe((request) => request.accept(ep));
  await Promise.all([offered, blocked]);
  const remote = RemoteSegment.decode(sink.bytes);
  sink.bytes.fill(0);

  const read = ep.read(sink, remote, { timeout: 1 });
  const error = await t.throwsAsync(read, { code: 'DAT_TIMEOUT_EXPIRED' });
  t.throws(() => sink.close(), { code: 'DAT_INVALID_STATE' });
  t.deepEqual(sink.bytes, new Uint8Array(16));

  target.stdin.write('\n');
  t.like(await error.completion, { status: 'success', length: 16 });
  t.deepEqual(sink.bytes, new Uint8Array(16).fill(7));
  t.notThrows(() => sink.close());
});

const parts = ({ address, length, key }) => ({ address, length, key });

test("a remote segment's encoding is address, length and key, big-endian, with all 64 bits kept", (t) => {
  const original = { address: 0xfedcba9876543210n, length: 0x80000001, key: 0xf0000002 };
  const encoded = RemoteSegment.from(original).encode();
  t.is(Buffer.from(encoded).toString('hex'), 'fedcba987654321080000001f0000002');
  t.deepEqual(parts(RemoteSegment.decode(encoded)), original);
});

test('decoding a remote segment respects the offset of a view and ignores padding', (t) => {
  const bytes = new Uint8Array(60);
  bytes.set(RemoteSegment.from({ address: 4096, length: 5, key: 6 }).encode(), 4);
  t.deepEqual(parts(RemoteSegment.decode(bytes.subarray(4))), {
    address: 4096n,
    length: 5,
    key: 6,
  });
});

test('a slice of a remote segment carries into the high word', (t) => {
  const whole = RemoteSegment.from({ address: 0x1_ffff_fff0n, length: 2 ** 33, key: 1 });
  t.deepEqual(parts(whole.slice(0x20, 8)), { address: 0x2_0000_0010n, length: 8, key: 1 });
  t.is(whole.slice(2 ** 32 + 16).address, 0x3_0000_0000n);
  t.is(whole.slice(16).length, 2 ** 33 - 16);
});

test('bad parts of a remote segment are refused by name', (t) => {
  const good = { address: 0, length: 8, key: 1 };
  const refused = (call, message) => t.throws(call, { code: 'DAT_INVALID_PARAMETER', message });
  refused(() => RemoteSegment.from({ ...good, address: -1 }), /address/);
  refused(() => RemoteSegment.from({ ...good, address: 2n ** 64n }), /address/);
  refused(() => RemoteSegment.from({ ...good, length: 1.5 }), /length/);
  refused(() => RemoteSegment.from({ ...good, key: 2 ** 32 }), /key/);
  refused(() => RemoteSegment.from(undefined), /address/);
  refused(() => RemoteSegment.from(good).slice(4, 5), /length/);
  refused(() => RemoteSegment.from({ ...good, length: 2 ** 32 }).encode(), /length/);
  refused(() => RemoteSegment.decode(new Uint8Array(15)), /16 bytes/);
});

test('a registration that a lost device refuses does not keep its memory allocated', (t) => {
  const { ia, pz } = open(t);
  const lmr = pz.allocate(4096);
  const own = ia.allocatePrivate(4096);
  const views = [lmr.bytes.fill(7), own.bytes.fill(7)];
  injectFault(ia, 'device-removed');
  ia.progress();
  t.throws(() => pz.registerPrivate(views[0]), { code: 'DAT_INVALID_STATE' });
  t.throws(() => own.register(pz, {}), { code: 'DAT_INVALID_STATE' });
  lmr.close();
  own.release();
  t.deepEqual([views[0][0], views[1][0]], [0, 0]);
});
