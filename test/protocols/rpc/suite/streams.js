import assert from 'node:assert/strict';
import {
  concat,
  EMPTY,
  from,
  lastValueFrom,
  map,
  of,
  Subject,
  take,
  throwError,
  toArray,
} from 'rxjs';
import { pattern, range, until } from '../../../helpers.js';
import {
  ABORTED,
  assertBytes,
  BAD,
  collect,
  counter,
  drain,
  heldCalls,
  KiB,
  settle,
  takeFrom,
  TIMED_OUT,
  watched,
} from './rig.js';

const all = (items$) => lastValueFrom(items$.pipe(toArray()));

export default {
  async 'a stream carries the items of an Observable or an async iterable, in order'(rig) {
    const mixed = [undefined, null, pattern(20_000), 0, 'x'.repeat(20_000), [pattern(40_000, 1)]];
    const items = [...mixed, ...range(rig.isEmulated ? 70 : 1000), pattern(20_000, 2)];
    const { client } = await rig.open({
      observable: () => from(items),
      iterable: () => counter(items.length, (i) => items[i]),
      promised: async () => from(items),
      empty: () => EMPTY,
    });
    assert.deepEqual(await all(client.stream$('observable')), items);
    assert.deepEqual(await collect(client.stream('iterable', 0, { window: 1 })), items);
    assert.deepEqual(await collect(client.stream('promised', 0, { window: 7 })), items);
    assert.deepEqual(await collect(client.stream('empty')), []);
    await assert.rejects(client.call('empty'), { ...BAD, message: /use stream/ });
  },

  async 'a stream is cold, and each subscription is a call'(rig) {
    let calls = 0;
    const { client } = await rig.open({ numbered: (base) => of(base + calls++) });
    const items$ = client.stream$('numbered', 10);
    const iterator = client.stream('numbered', 20);
    await client.stream('numbered', 30).return();
    await settle(client);
    assert.equal(calls, 0);
    assert.deepEqual([await all(items$), await all(items$)], [[10], [11]]);
    assert.deepEqual(await collect(iterator), [22]);
  },

  async 'an error ends a stream after the items before it'(rig) {
    const error = Object.assign(new RangeError('spent'), { code: 'E_SPENT' });
    const items = [1, pattern(20_000), 3, pattern(20_000, 1)];
    const { client } = await rig.open({
      observable: () =>
        concat(
          from(items),
          throwError(() => error),
        ),
      async *iterable() {
        yield* items;
        throw error;
      },
      unsendable: () => counter(9, (i) => items[i] ?? Symbol('s')),
      refusing: () => Promise.reject(error),
    });
    for (const [method, expected, code] of [
      ['observable', items, 'E_SPENT'],
      ['iterable', items, 'E_SPENT'],
      ['unsendable', items, 'DAT_INVALID_PARAMETER'],
      ['refusing', [], 'E_SPENT'],
    ]) {
      const outcome = await drain(client.stream(method, 0, { window: 2 }));
      assert.deepEqual([outcome.items, outcome.error?.code], [expected, code], method);
    }
    await assert.rejects(all(client.stream$('observable')), RangeError);
  },

  async 'an async iterable is pulled only as the window allows'(rig) {
    let source;
    const { client } = await rig.open({ count: () => (source = counter()) });
    for (const window of [1, 8, undefined]) {
      const size = window ?? 64;
      const iterator = client.stream('count', 0, { window });
      let taken = 0;
      for (const count of [1, 1, size]) {
        const expected = range(count).map((i) => taken + i);
        assert.deepEqual(await takeFrom(iterator, count), expected);
        taken += count;
        // Credit returns a quarter of the window at a time.
        await until(() => source.pulled > taken + 0.75 * size);
        await settle(client);
        assert.ok(source.pulled <= taken + size, `${source.pulled - taken} ahead, of ${size}`);
      }
      await iterator.return();
      await until(() => source.hasEnded);
    }
  },

  async "an async iterable may reuse an item's array once the next is pulled"(rig) {
    const bytes = new Uint8Array(100 * KiB);
    const { client } = await rig.open({ fills: () => counter(6, (i) => bytes.fill(i)) });
    const items = await collect(client.stream('fills'));
    assert.equal(items.length, 6);
    for (const [i, item] of items.entries()) assertBytes(item, bytes.fill(i));
  },

  async 'each overflow mode keeps the items that it says, and a subscriber may choose'(rig) {
    const methods = { burst: () => from(range(20)) };
    const { client: strict } = await rig.open(methods, { buffer: 3 });
    const { client: lossy } = await rig.open(methods, { buffer: 3, overflow: 'drop-oldest' });
    for (const [client, overflow, items, code] of [
      [strict, undefined, [0, 1], 'DAT_QUEUE_FULL'],
      [strict, 'drop-oldest', [0, 1, 17, 18, 19]],
      [strict, 'drop-newest', [0, 1, 2, 3, 4]],
      [lossy, undefined, [0, 1, 17, 18, 19]],
      [lossy, 'error', [0, 1], 'DAT_QUEUE_FULL'],
    ]) {
      const outcome = await drain(client.stream('burst', 0, { window: 2, overflow }));
      assert.deepEqual([outcome.items, outcome.error?.code], [items, code]);
    }
    assert.deepEqual(await collect(strict.stream('burst', 0, { window: 17 })), range(20));
  },

  async 'a slow subscriber to a hot Observable harms no other'(rig) {
    const prices$ = new Subject();
    const { server, client } = await rig.open({ prices: () => prices$ }, { buffer: 8 });
    const other = await rig.client(server);
    const fast = [client, other].map((subscriber) => all(subscriber.stream$('prices')));
    const slow = ['drop-oldest', 'error'].map((overflow) =>
      client.stream('prices', 0, { window: 1, overflow }),
    );
    const firsts = slow.map((iterator) => iterator.next());
    await Promise.all([settle(client), settle(other)]);
    for (const price of range(100)) {
      prices$.next(price);
      if (price === 0 || price % 25 === 24) await Promise.all([settle(client), settle(other)]);
    }
    prices$.complete();
    assert.deepEqual(await Promise.all(fast), [range(100), range(100)]);
    for (const { value } of await Promise.all(firsts)) assert.equal(value, 0);
    assert.deepEqual(await collect(slow[0]), [1, ...range(100).slice(-8)]);
    const { items, error } = await drain(slow[1]);
    assert.deepEqual([items, error.code], [[1], 'DAT_QUEUE_FULL']);
  },

  async "every way to leave a stream tears down the server's side"(rig) {
    const { items$, subscribers } = watched();
    const signals = [];
    const { client } = await rig.open({ watch: (_, { signal }) => (signals.push(signal), items$) });
    const controller = new AbortController();
    const { signal } = controller;
    const subscription = client.stream$('watch').subscribe();
    const iterator = client.stream('watch');
    const step = iterator.next();
    const first = all(client.stream$('watch').pipe(take(1)));
    const aborted = assert.rejects(all(client.stream$('watch', 0, { signal })), ABORTED);
    const closed = assert.rejects(collect(client.stream('watch')), ABORTED);
    await until(() => subscribers.length === 5);
    const ways = [
      () => subscription.unsubscribe(),
      () => iterator.return(),
      () => subscribers[2].next('only'),
      () => controller.abort(),
      () => client.close(),
    ];
    for (const [i, leave] of ways.entries()) {
      assert.deepEqual([subscribers[i].closed, signals[i].aborted], [false, false]);
      await leave();
      await until(() => subscribers[i].closed && signals[i].aborted);
    }
    assert.deepEqual([await step, await first], [{ done: true, value: undefined }, ['only']]);
    await Promise.all([aborted, closed]);
  },

  async "a stream's timeout is for all of it, however its items flow"(rig) {
    const source = counter();
    const { client } = await rig.open({ count: () => source });
    await assert.rejects(collect(client.stream('count', 0, { timeout: 30 })), TIMED_OUT);
    await settle(client);
    await until(() => source.hasEnded || source.pulled === 0);
  },

  async 'a stream that a handler returns after its caller has left is not read'(rig) {
    const { calls, hold } = heldCalls();
    const { client } = await rig.open({ hold });
    client.stream$('hold').subscribe().unsubscribe();
    await until(() => calls[0]?.signal.aborted);
    const asked = [];
    const ask = (name) => async () => (asked.push(name), { done: true });
    calls[0].resolve({
      [Symbol.asyncIterator]: () => ({ next: ask('next'), return: ask('return') }),
    });
    await settle(client);
    assert.deepEqual(asked, ['return']);
  },

  async 'a stream past maxStreams fails alone, and one that has been left makes room'(rig) {
    const { items$, subscribers } = watched();
    const { client } = await rig.open({ watch: () => items$ }, { maxStreams: 2 });
    const FULL = { code: 'DAT_INSUFFICIENT_RESOURCES' };
    const leaver = client.stream$('watch').subscribe();
    const kept = all(client.stream$('watch'));
    await assert.rejects(collect(client.stream('echo', 1)), FULL);
    await assert.rejects(client.call('echo', of(1)), FULL);
    leaver.unsubscribe();
    assert.deepEqual(await collect(client.stream('echo', 1)), [1]);
    subscribers[1].next('still here');
    subscribers[1].complete();
    assert.deepEqual(await kept, ['still here']);
  },

  async 'an input may be a stream, which the handler subscribes to or iterates'(rig) {
    const { client } = await rig.open({
      iterate: collect,
      subscribe: all,
      doubled: (numbers$) => numbers$.pipe(map((number) => 2 * number)),
    });
    const numbers = range(rig.isEmulated ? 80 : 3000);
    const items = [undefined, pattern(20_000), ...numbers, pattern(20_000, 1)];
    const iterable = () => counter(items.length, (i) => items[i]);
    assert.deepEqual(await client.call('iterate', from(items)), items);
    assert.deepEqual(await client.call('subscribe', iterable()), items);
    assert.deepEqual(await client.call('iterate', EMPTY), []);
    assert.deepEqual(await collect(client.stream('echo', iterable(), { window: 2 })), items);
    assert.deepEqual(await all(client.stream$('doubled', of(1, 2, 3))), [2, 4, 6]);
  },

  async 'an input is pulled 64 items ahead of its handler, and ends with its call'(rig) {
    const { calls, hold } = heldCalls();
    const { client } = await rig.open({ hold });
    const source = counter();
    const { items$, subscribers } = watched();
    const results = [client.call('hold', source), client.call('hold', items$)];
    await until(() => source.pulled >= 64);
    await settle(client);
    assert.equal(source.pulled, 64);
    assert.deepEqual(await takeFrom(calls[0].input[Symbol.asyncIterator](), 32), range(32));
    await until(() => source.pulled >= 96);
    await settle(client);
    assert.deepEqual([source.pulled, source.hasEnded, subscribers[0].closed], [96, false, false]);
    calls[0].resolve('early');
    calls[1].reject(new Error('refused'));
    await assert.rejects(results[1], { message: 'refused' });
    assert.equal(await results[0], 'early');
    await until(() => source.hasEnded && subscribers[0].closed);
  },

  async 'an input that fails cancels its call with that error'(rig) {
    const outcomes = [];
    const { client } = await rig.open({
      read: async (items, { signal }) => void outcomes.push({ ...(await drain(items)), signal }),
    });
    const { items$, subscribers } = watched();
    const call = client.call('read', items$);
    subscribers[0].next(1);
    await settle(client);
    const cause = new Error('disk');
    subscribers[0].error(cause);
    await assert.rejects(call, (error) => error === cause);
    await assert.rejects(client.call('read', of(Symbol('s'))), BAD);
    await until(() => outcomes.length === 2);
    assert.deepEqual(
      outcomes.map(({ items, error, signal }) => [items, error.code, signal.aborted]),
      [
        [[1], 'DAT_ABORT', true],
        [[], 'DAT_ABORT', true],
      ],
    );
  },

  async "streams that fill the channel's window go on once it drains"(rig) {
    const count = rig.isEmulated ? 30 : 500;
    const itemAt = (i) => pattern(4000, i);
    const small = { window: 8 * KiB };
    const { client } = await rig.open({}, small, small);
    const echoed = range(3).map(() => collect(client.stream('echo', counter(count, itemAt))));
    const called = Promise.all(range(count).map((i) => client.call('echo', itemAt(i))));
    for (const items of await Promise.all([...echoed, called])) {
      assert.deepEqual(items, range(count).map(itemAt));
    }
  },
};
