/** Reads, writes and atomics through cookies. */
import ava from 'ava';
import { firstValueFrom, take as first, toArray } from 'rxjs';
import { range, until } from '../../helpers.js';
import { quickOrFull } from '../../matrix.js';
import {
  bound,
  cutLinks,
  deviceOf,
  links,
  LINKS,
  MIB,
  pair,
  pattern,
  tune,
  vacant,
} from './helpers.js';

const test = ava.serial;
const ALL = ['remote-read', 'remote-write', 'remote-atomic'];

/** The owner registers `memory`, and sends the user its cookie. */
async function lend(t, memory, { link, access = ALL, useOnce } = {}) {
  const [owner, user] = await pair(t, { link });
  const region = owner.register(memory, { access, useOnce });
  await owner.send('', user.address(), { cookie: region.cookie });
  const offer = await user.receive();
  return { owner, user, region, at: offer, cookie: offer.cookie };
}

const notices = (socket, count) =>
  firstValueFrom(socket.notifications$.pipe(first(count), toArray()));

for (const link of LINKS) {
  test(`${link}: a write is in place before its message, and a read before its own`, async (t) => {
    const memory = Buffer.alloc(2 * MIB + 3).subarray(3);
    const { owner, user, at, cookie } = await lend(t, memory, { link });
    const source = pattern(2 * MIB - 5);
    const written = user.write(source, at, { cookie, offset: 5, message: 'written' });
    t.is(`${(await owner.receive()).data}`, 'written');
    t.true(memory.subarray(5).equals(source));
    await written;

    const sink = Buffer.alloc(source.length);
    const read = user.read(sink, at, { cookie, offset: 5, message: 'read' });
    await owner.receive();
    memory.fill(0);
    await read;
    t.true(sink.equals(source));
  });

  test(`${link}: atomics return the old value, one after another`, async (t) => {
    const memory = BigUint64Array.of(0n, 1n << 40n);
    const { user, at, cookie } = await lend(t, memory, { link });
    const olds = await Promise.all(range(300).map(() => user.fetchAdd(1, at, { cookie })));
    t.deepEqual(olds, range(300).map(BigInt));
    t.is(await user.compareSwap(1, 2, at, { cookie, offset: 8 }), 1n << 40n);
    t.is(await user.compareSwap(1n << 40n, 3, at, { cookie, offset: 8 }), 1n << 40n);
    await t.throwsAsync(user.fetchAdd(1, at, { cookie, offset: 4 }), { message: /multiple of 8/ });
    await user.flush();
    t.deepEqual([...memory], [300n, 3n]);
  });

  test(`${link}: a refused operation fails with its message, and later ones arrive`, async (t) => {
    const memory = pattern(64);
    const { owner, user, at, cookie } = await lend(t, memory, { link, access: ['remote-read'] });
    for (const attempt of [
      (options) => user.write(Buffer.alloc(8), at, { ...options, cookie }),
      (options) => user.read(Buffer.alloc(8), at, { ...options, cookie, offset: 60 }),
      (options) => user.read(Buffer.alloc(8), at, { ...options, cookie: cookie ^ 1n }),
    ]) {
      const refused = attempt({ message: 'never', token: 7 });
      await user.send('next', at);
      await t.throwsAsync(refused, { code: 'DAT_DTO_ERR_REMOTE_ACCESS' });
      t.deepEqual(await notices(user, 1), [
        { type: 'operation', token: 7, status: 'remote-access' },
      ]);
      t.is(`${(await owner.receive()).data}`, 'next');
    }
    t.deepEqual(memory, pattern(64));
  });

  test(`${link}: an operation that is called after a refusal waits for the next link`, async (t) => {
    const { user, at, cookie } = await lend(t, pattern(8), { link });
    const sink = Buffer.alloc(8);
    await user.read(sink, at, { cookie, offset: 1 }).catch(() => user.read(sink, at, { cookie }));
    t.deepEqual(sink, pattern(8));
  });
}

test('a use-once region closes after one operation, with or without a message', async (t) => {
  for (const message of ['done', undefined]) {
    const { user, region, at, cookie } = await lend(t, pattern(8), { useOnce: true });
    const sink = Buffer.alloc(8);
    await Promise.all([user.read(sink, at, { cookie, message }), user.flush()]);
    t.deepEqual(sink, pattern(8));
    t.false(region.isOpen);
    await t.throwsAsync(user.read(sink, at, { cookie }), { code: 'DAT_DTO_ERR_REMOTE_ACCESS' });
  }
});

test('the message of a read or an atomic is fenced, unless the option says not', async (t) => {
  const { user, at, cookie } = await lend(t, new BigUint64Array(1));
  // The owner connected, so the user's endpoint is on its service port.
  const endpoint = links().find(({ local }) => local.port === user.address().servicePort);
  const { postSend } = endpoint;
  let fenced;
  endpoint.postSend = (segment, options) => {
    if (options.fence) fenced.push(`${Buffer.from(segment.bytes.subarray(48))}`);
    postSend.call(endpoint, segment, options);
  };
  for (const fence of [undefined, true, false]) {
    fenced = [];
    await user.read(Buffer.alloc(8), at, { cookie, fence, message: 'read' });
    await user.write(Buffer.alloc(8), at, { cookie, fence, message: 'write' });
    await user.fetchAdd(1, at, { cookie, fence, message: 'add' });
    await user.send('plain', at);
    await user.flush();
    t.deepEqual(fenced, fence === false ? [] : ['read', 'add']);
  }
});

test('only operations that have a token are notified, and none is heard without a message', async (t) => {
  const { owner, user, at, cookie } = await lend(t, pattern(8));
  for (const token of [0, undefined, 'b']) await user.write(pattern(8), at, { cookie, token });
  t.like(await notices(user, 2), [
    { token: 0, status: 'success' },
    { token: 'b', status: 'success' },
  ]);
  await user.send('only this', at);
  t.is(`${(await owner.receive()).data}`, 'only this');
});

test('an operation is never repeated when its link drops', async (t) => {
  const memory = new BigUint64Array(1);
  const { user, at, cookie } = await lend(t, memory, { link: 'tcp' });
  const count = quickOrFull(300, 1000);
  const adds = range(count).map(() => user.fetchAdd(1, at, { cookie }));
  cutLinks();
  const outcomes = await Promise.allSettled(adds);
  const dropped = outcomes.filter(({ reason }) => reason?.code === 'DAT_DTO_ERR_FLUSHED');
  const olds = outcomes.flatMap(({ value }) => value ?? []);
  t.true(dropped.length > 0 && olds.length > 0);
  t.is(dropped.length + olds.length, count);
  t.is(new Set(olds).size, olds.length);
  t.true(memory[0] >= olds.length && memory[0] <= count);
});

test('an operation that is not yet posted can time out or be cancelled', async (t) => {
  const user = await bound(t);
  const dead = await vacant(t);
  const cookie = 1n;
  const late = user.read(Buffer.alloc(8), dead, { cookie, timeout: 1, token: 'late' });
  t.is((await t.throwsAsync(late, { code: 'DAT_TIMEOUT_EXPIRED' })).completion, undefined);
  const cancelled = user.fetchAdd(1, dead, { cookie, token: 'cancelled' });
  t.is(user.cancel(dead), 1);
  await t.throwsAsync(cancelled, { code: 'DAT_ABORT' });
  t.like(await notices(user, 2), [{ status: 'cancelled' }, { status: 'cancelled' }]);
});

test('the error of an aborted read that was posted has a promise of its real outcome', async (t) => {
  const { user, at, cookie } = await lend(t, pattern(MIB), { link: 'tcp' });
  const sink = Buffer.alloc(MIB);
  const controller = new AbortController();
  const read = user.read(sink, at, { cookie, signal: controller.signal });
  controller.abort();
  await (
    await t.throwsAsync(read, { code: 'DAT_ABORT' })
  ).completion;
  t.true(sink.equals(pattern(MIB)));
});

test('the registration cache reuses an entry, and evicts it when idle', async (t) => {
  const { user, at, cookie } = await lend(t, pattern(8));
  const sink = Buffer.alloc(8);
  for (let n = 0; n < 5; n++) await user.read(sink, at, { cookie });
  t.deepEqual(deviceOf(user).registrations, { inUse: 0, idle: 1 });
  await until(() => deviceOf(user).registrations.idle === 0);
});

test('regions are limited, close with their socket, and refuse bad arguments', async (t) => {
  tune(t, { maxRegions: 1 });
  const { owner, user, region, at, cookie } = await lend(t, pattern(8));
  t.throws(() => owner.register(pattern(8)), { message: /maxRegions/ });
  t.throws(() => user.register(pattern(8), { access: [] }), { message: /access/ });
  t.throws(() => user.register('text'), { message: /memory/ });
  await t.throwsAsync(user.read(Buffer.alloc(0), at, { cookie }), { message: /above 0/ });
  await t.throwsAsync(user.read(Buffer.alloc(8), at, {}), { message: /cookie/ });
  await t.throwsAsync(user.read(Buffer.alloc(8), at, { cookie, offset: -1 }), {
    message: /offset/,
  });
  await t.throwsAsync(user.fetchAdd(1, at, { cookie, fence: 'no' }), { message: /fence must be/ });
  t.throws(() => user.register(pattern(8), { useOnce: 'no' }), { message: /useOnce must be/ });
  t.is(deviceOf(owner).regions, 1);
  owner.close();
  t.false(region.isOpen);
});
