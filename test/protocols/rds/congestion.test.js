/** Send buffers, congestion, cancelling and flushing. */
import { createHook } from 'node:async_hooks';
import { setImmediate as turn, setTimeout as sleep } from 'node:timers/promises';
import ava from 'ava';
import { firstValueFrom } from 'rxjs';
import { PendingFlushes } from '../../../dist/protocols/rds/flushes.js';
import { range, until } from '../../helpers.js';
import { quickOrFull } from '../../matrix.js';
import {
  beside,
  bound,
  congest,
  connectionsOf,
  counting,
  cutLinks,
  KIB,
  LINKS,
  MIB,
  numbered,
  numberOf,
  pair,
  socketInfo,
  take,
  tune,
  vacant,
} from './helpers.js';

const test = ava.serial;
const SMALL = { receiveBufferSize: 16 * KIB };

/**
 * Whether 100 ms ever pass with almost no callbacks. Each turn of the engine is one, as is a timer.
 */
async function fallsAsleep() {
  for (let tries = 0; tries < 50; tries++) {
    let callbacks = 0;
    const hook = createHook({ before: () => callbacks++ }).enable();
    await sleep(100);
    hook.disable();
    // The sleep makes a few of its own.
    if (callbacks <= 5) return true;
  }
  return false;
}

for (const link of LINKS) {
  test(`${link}: a paused receiver holds up only what is sent to it, and gets it in order`, async (t) => {
    const [sender, paused] = await pair(t, { link, ...SMALL });
    const accepted = await congest(sender, paused.address());
    t.true(accepted > 16 && socketInfo(paused).congested);
    let isSent = false;
    const waiting = sender.send(numbered(accepted), paused.address()).then(() => (isSent = true));

    // One shares the congested port's connection, and one does not.
    for (const other of [await beside(t, paused), await bound(t, { link })]) {
      for (const n of range(50)) await sender.send(numbered(n), other.address());
      t.deepEqual((await take(other, 50)).map(numberOf), range(50));
    }
    t.true(await fallsAsleep(), 'the loop sleeps meanwhile');
    t.false(isSent);

    t.deepEqual((await take(paused, accepted + 1)).map(numberOf), range(accepted + 1));
    await waiting;
    t.like(await firstValueFrom(sender.notifications$), {
      type: 'uncongested',
      ...paused.address(),
    });
  });
}

test('a port clears only below half of its buffer, or when it closes', async (t) => {
  const [sender, receiver] = await pair(t, SMALL);
  const to = receiver.address();
  await beside(t, receiver);
  const accepted = await congest(sender, to);
  await take(receiver, accepted - 8);
  t.like(socketInfo(receiver), { receiveBuffered: 8 * KIB, congested: true });
  await receiver.receive();
  t.like(socketInfo(receiver), { congested: false });
  await firstValueFrom(sender.notifications$);

  await congest(sender, to);
  receiver.close();
  t.like(await firstValueFrom(sender.notifications$), { type: 'uncongested' });
});

test('news of a cleared port comes even if the link was down at the time', async (t) => {
  const [sender, receiver] = await pair(t, SMALL);
  const accepted = await congest(sender, receiver.address());
  const waiting = sender.send(numbered(accepted), receiver.address());
  cutLinks();
  t.deepEqual((await take(receiver, accepted + 1)).map(numberOf), range(accepted + 1));
  await waiting;
});

test('a message that is refused past the allowance holds up no other port', async (t) => {
  tune(t, { congestionAllowance: MIB });
  const [early, paused] = await pair(t, SMALL);
  const late = await bound(t);
  const other = await beside(t, paused);
  await early.send(numbered(0, MIB), paused.address());
  await early.flush();
  const risen = counting();
  // It has no link yet, so it cannot know of the congestion.
  for (const n of [1, 2, 3]) void late.send(numbered(n, 20 * KIB), paused.address());
  await until(() => risen().overruns > 0);
  await late.send('through', other.address());
  t.is(`${(await other.receive()).data}`, 'through');
  t.like(risen(), { overruns: 1 });
  t.deepEqual((await take(paused, 4)).map(numberOf), range(4));
  await late.flush();
  t.like(connectionsOf(late), [{ unsent: 0, unacknowledged: 0 }]);
});

test('a slow consumer slows a flood of sends, and holds little', async (t) => {
  const [sender, receiver] = await pair(t, { ...SMALL, sendBufferSize: 16 * KIB });
  const total = quickOrFull(400, 2000);
  const sends = range(total).map((n) => sender.send(numbered(n, KIB), receiver.address()));
  let count = 0;
  let most = 0;
  for await (const message of receiver) {
    if (numberOf(message) !== count) t.fail(`message ${count} is out of place`);
    most = Math.max(most, socketInfo(receiver).receiveBuffered);
    if (++count === total) break;
    if (count % 50 === 0) await sleep(1);
  }
  await Promise.all(sends);
  t.true(most <= 64 * KIB, `${most} bytes were unread`);
});

test('a dead peer fills only its own send buffer', async (t) => {
  const [sender, alive] = await pair(t, { sendBufferSize: 2 * KIB });
  const dead = await vacant(t);
  const risen = counting();
  t.deepEqual(
    range(3).map((n) => sender.trySend(numbered(n, 1500), dead)),
    [true, true, false],
  );
  t.like(socketInfo(sender), { sendBuffered: 3000 });
  t.like(risen(), { blockedSends: 1 });
  for (const n of range(100)) await sender.send(numbered(n, KIB), alive.address());
  t.deepEqual((await take(alive, 100)).map(numberOf), range(100));
  await t.throwsAsync(sender.flush({ timeout: 5 }), { code: 'DAT_TIMEOUT_EXPIRED' });

  const revived = await bound(t, dead);
  t.like(await firstValueFrom(sender.notifications$), { type: 'drained', ...dead });
  t.deepEqual((await take(revived, 2)).map(numberOf), [0, 1]);
});

test('connectionSendLimit bounds all the sockets of a connection together', async (t) => {
  tune(t, { connectionSendLimit: 2 * KIB });
  const first = await bound(t);
  const second = await beside(t, first);
  const dead = await vacant(t);
  t.true(first.trySend(Buffer.alloc(2 * KIB), dead));
  t.false(second.trySend('x', dead));
  first.close();
  t.true(second.trySend('x', dead));
});

test('congested ports that hold all of connectionSendLimit hold up no other port', async (t) => {
  tune(t, { connectionSendLimit: 64 * KIB, sendRing: 8, receiveRing: 8 });
  const [sender, reader] = await pair(t);
  const paused = await beside(t, reader, { receiveBufferSize: 1 });
  // The link carries only the first few before it hears of the congestion.
  for (const n of range(13)) {
    await sender.send(numbered(n, n < 12 ? 4 * KIB : 64 * KIB), paused.address());
  }
  await until(() => socketInfo(paused).congested && connectionsOf(sender)[0].unacknowledged === 0);
  t.true(socketInfo(sender).sendBuffered >= 64 * KIB);
  for (const n of range(20)) void sender.send(numbered(n), reader.address());
  t.deepEqual((await take(reader, 20)).map(numberOf), range(20));
  t.deepEqual((await take(paused, 13)).map(numberOf), range(13));
});

test('a send that times out, is aborted or loses its buffer is withdrawn alone', async (t) => {
  const sender = await bound(t, { sendBufferSize: 1 });
  const dead = await vacant(t);
  const moved = new Uint8Array(8);
  await sender.send(numbered(0), dead);
  const late = sender.send('late', dead, { timeout: 1 });
  const aborted = sender.send('aborted', dead, { signal: AbortSignal.timeout(1) });
  const detached = t.throwsAsync(sender.send(moved, dead), { message: /detached/ });
  const last = sender.send(numbered(1), dead);
  structuredClone(moved.buffer, { transfer: [moved.buffer] });
  await Promise.all([
    t.throwsAsync(late, { code: 'DAT_TIMEOUT_EXPIRED' }),
    t.throwsAsync(aborted, { code: 'DAT_ABORT' }),
  ]);
  const revived = await bound(t, dead);
  await Promise.all([detached, last, sender.flush()]);
  t.deepEqual((await take(revived, 2)).map(numberOf), [0, 1]);
  t.is(socketInfo(revived).receiveBuffered, 0);
});

test('cancel forgets what one socket sent to one port, and nothing else', async (t) => {
  const sender = await bound(t, { sendBufferSize: 512 });
  const other = await beside(t, sender);
  const dead = await vacant(t);
  const elsewhere = { ...dead, port: dead.port ^ 1 };
  await Promise.all([sender.send('a', dead), sender.send('b', dead)]);
  const waiting = sender.send('c', dead);
  const flushed = sender.flush();
  await Promise.all([sender.send('elsewhere', elsewhere), other.send('other', dead)]);
  t.is(sender.cancel(dead), 3);
  await t.throwsAsync(waiting, { code: 'DAT_ABORT' });
  await flushed;
  t.like(socketInfo(sender), { sendBuffered: 256 });

  const revived = await bound(t, dead);
  const neighbour = await bound(t, elsewhere);
  await Promise.all([sender.flush(), other.flush()]);
  await sender.send('d', dead);
  t.deepEqual(
    (await take(revived, 2)).map(({ data }) => `${data}`),
    ['other', 'd'],
  );
  t.is(`${(await neighbour.receive()).data}`, 'elsewhere');
});

test('cancelling all that a dead peer is owed ends the attempts to reach it', async (t) => {
  const sender = await bound(t);
  const dead = await vacant(t);
  await sender.send('x', dead);
  await until(() => connectionsOf(sender)[0].state === 'waiting');
  sender.cancel(dead);
  await until(() => connectionsOf(sender)[0].state === 'idle');
  t.regex(connectionsOf(sender)[0].lastError, /nobody is listening/);
});

const permutations = (items) =>
  items.length === 0
    ? [[]]
    : items.flatMap((item, at) => permutations(items.toSpliced(at, 1)).map((r) => [item, ...r]));

test('in every order of events, a flush resolves with the last message before it', async (t) => {
  // Flush number `at` follows this many of the three messages.
  const BEFORE = [1, 2, 2, 3];
  const aborts = quickOrFull(['abort 0', 'abort 1'], ['abort 0', 'abort 1', 'abort 3']);
  for (const events of permutations([0, 1, 2, ...aborts])) {
    const flushes = new PendingFlushes();
    const actual = BEFORE.map(() => 'pending');
    const expected = [...actual];
    const controllers = BEFORE.map((before, at) => {
      const controller = new AbortController();
      flushes.add(before, before, { signal: controller.signal }).then(
        () => (actual[at] = 'resolved'),
        () => (actual[at] = 'aborted'),
      );
      return controller;
    });
    const unsettled = new Set(range(3));
    for (const event of events) {
      if (unsettled.delete(event)) flushes.settled(event);
      else controllers[event.at(-1)].abort();
      BEFORE.forEach((before, at) => {
        if (expected[at] !== 'pending') return;
        if (event === `abort ${at}`) expected[at] = 'aborted';
        else if (Math.min(...unsettled) >= before) expected[at] = 'resolved';
      });
      await turn();
      t.deepEqual(actual, expected, `${events}`);
    }
  }
});

test('flushes that expire behind a waiting one do not accumulate', async (t) => {
  const flushes = new PendingFlushes();
  const first = flushes.add(1, 1, {});
  for (const issued of range(100).map((index) => index + 2)) {
    const controller = new AbortController();
    const flush = flushes.add(issued, issued, { signal: controller.signal });
    controller.abort();
    await t.throwsAsync(flush, { code: 'DAT_ABORT' });
    t.true(flushes.length <= 2);
  }
  flushes.settled(0);
  await first;
});
