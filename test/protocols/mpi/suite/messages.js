import { randomFillSync } from 'node:crypto';
import test from 'ava';
import { failureOf, range, until, yieldsToEventLoop } from '../../../helpers.js';
import { fullMatrix, quickOrFull } from '../../../matrix.js';
import { adapterOf, isPending, jobFor, onEach } from '../jobs.js';

const LARGE = 300_000;
const random = (length) => randomFillSync(Buffer.alloc(length));
const refused = (message) => ({ code: 'DAT_INVALID_PARAMETER', message });
const connectionsOf = (world) => adapterOf(world).resources().endpoint;

for (const link of ['shm', 'tcp']) {
  test.serial(`${link}: every kind of value arrives as what it was`, async (t) => {
    const [a, b] = await jobFor(t, 2, { links: [link] });
    const arrays = [
      Int8Array,
      Uint8ClampedArray,
      Uint16Array,
      Int32Array,
      Float32Array,
      Float64Array,
    ];
    const values = [
      ...arrays.flatMap((Type) => [
        new Type(0),
        Type.of(9, 1, 2, 3).subarray(1),
        Type.from(range(99)),
      ]),
      BigInt64Array.of(-1n),
      Buffer.from('text'),
      Uint8Array.of(1),
      Float64Array.of(NaN, -0),
      1.5,
      -0,
      NaN,
      2n ** 70n,
      'text',
      null,
      undefined,
      true,
      new Date(5),
      new Set([[1]]),
      { nested: Float64Array.of(1), long: 'x'.repeat(LARGE) },
    ];
    for (const [to, receiver] of [a, b].entries()) {
      for (const data of values) {
        const [message] = await Promise.all([receiver.receive(), a.send(data, { to, tag: 7 })]);
        t.deepEqual(message, { data, from: 0, tag: 7 });
        if (ArrayBuffer.isView(data)) t.is(message.data.constructor, data.constructor);
      }
    }
  });
}

test.serial('into receives in place, and a message that does not fit is kept', async (t) => {
  const [a, b] = await jobFor(t, 2);
  for (const length of [3, LARGE]) {
    const data = new Int32Array(length).fill(7);
    const sent = a.send(data, { to: 1 });
    await t.throwsAsync(b.receive({ into: new Int32Array(length - 1) }), {
      code: 'DAT_LENGTH_ERROR',
    });
    await t.throwsAsync(
      b.receive({ into: new Float32Array(length) }),
      refused(/cannot take a Int32/),
    );
    const memory = new Int32Array(length + 3).fill(-1);
    const message = await b.receive({ into: memory.subarray(1) });
    await sent;
    t.is(message.data.buffer, memory.buffer);
    t.is(message.data.length, length);
    t.is(
      memory.findIndex((value, i) => value !== (i === 0 || i > length ? -1 : 7)),
      -1,
    );
  }
});

test.serial('memory that cannot be registered is copied', async (t) => {
  const [a, b] = await jobFor(t, 2, { links: ['tcp'] });
  const resizable = () => Buffer.from(new ArrayBuffer(LARGE, { maxByteLength: 2 * LARGE }));
  const data = randomFillSync(resizable());
  const into = resizable();
  await Promise.all([a.send(data, { to: 1 }), b.receive({ into })]);
  t.true(into.equals(data));
});

test.serial('arrays stay registered only in bounded numbers, and while in use', async (t) => {
  const [a, b] = await jobFor(t, 2, { links: ['tcp'] });
  const regions = () => adapterOf(b).resources()['local-region'];
  await Promise.all([a.barrier(), b.barrier()]);
  const before = regions();
  for (let i = 0; i < 100; i++)
    await Promise.all([
      a.send(new Uint8Array(1 << 16), { to: 1 }),
      b.receive({ into: new Uint8Array(1 << 16) }),
    ]);
  t.true(regions() > before && regions() <= before + 64, `${regions() - before} regions`);
  // The cache takes two seconds to empty.
  if (fullMatrix) await until(() => regions() <= before, 100);
});

test.serial('the null rank is nobody, and an undefined rank or tag is refused', async (t) => {
  const [world] = await jobFor(t, 1);
  const nothing = { data: undefined, from: null, tag: null };
  await world.send(1, { to: null });
  t.deepEqual(await world.receive({ from: null }), nothing);
  t.deepEqual(await world.sendReceive(1, { to: null, from: null }), nothing);
  for (const [call, message] of [
    [() => world.send(1), /options of send must be an object/],
    [() => world.send(1, {}), /to must be a rank from 0 to 0, not undefined/],
    [() => world.send(1, { to: 1 }), /to must be a rank/],
    [() => world.send(1, { to: '0' }), /to must be a rank/],
    [() => world.send(1, { to: 0, tag: undefined }), /tag must be an integer/],
    [() => world.send(1, { to: 0, tag: 2 ** 31 }), /tag must be an integer/],
    [() => world.send(Symbol(), { to: 0 }), /cannot be sent/],
    [() => world.receive({ from: undefined }), /from must be a rank/],
    [() => world.receive({ from: -1 }), /from must be a rank/],
    [() => world.receive({ tag: undefined }), /tag must be an integer/],
    [() => world.receive({ source: 0 }), /An option of receive/],
    [() => world.receive({ into: [] }), /into must be a typed array/],
    [() => world.receive({ timeout: -1 }), /timeout must be/],
    [() => world.sendReceive(1, { to: 0, from: undefined }), /from must be a rank/],
    [() => world.probe({ from: null }), /from must be a rank/],
  ]) {
    await t.throwsAsync(call, refused(message));
  }
  t.is(world.tryProbe(), undefined);
});

test.serial('sendReceive shifts large arrays round a ring, in place', async (t) => {
  await onEach(await jobFor(t, 3), async (world) => {
    const to = (world.rank + 1) % 3;
    const from = (world.rank + 2) % 3;
    const data = new Int32Array(LARGE).fill(world.rank);
    const message = await world.sendReceive(data, {
      to,
      from,
      into: data,
      tag: to,
      receiveTag: world.rank,
    });
    t.true(message.data === data && data.every((value) => value === from));
  });
});

test.serial('probe describes a message and leaves it; tryProbe needs no event loop', async (t) => {
  const [a, b] = await jobFor(t, 2);
  const sent = a.send(new Float32Array(LARGE), { to: 1, tag: 4 });
  t.deepEqual(await b.probe(), { from: 0, tag: 4, type: 'Float32Array', length: LARGE });
  t.is(b.tryProbe({ tag: 5 }), undefined);
  void a.send(1, { to: 1, tag: 5 });
  let status;
  while (status === undefined) status = b.tryProbe({ tag: 5 });
  t.deepEqual(status, { from: 0, tag: 5, type: 'number', length: 1 });
  const into = new Float32Array(LARGE).fill(1);
  const received = b.receive({ into });
  while (into.at(-1) === 1) b.progress();
  t.is((await received).tag, 4);
  await sent;
});

test.serial('a rank that only polls takes in any number of messages', async (t) => {
  const [a, b] = await jobFor(t, 2);
  await Promise.all([a.barrier(), b.barrier()]);
  for (let tag = 0; tag < 400; tag++) {
    void a.send(tag, { to: 1, tag });
    while (b.tryProbe({ tag }) === undefined);
    if (tag % 64 === 0) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 5);
  }
  t.is((await b.receive({ tag: 399 })).data, 399);
});

test('a sendReceive that times out leaves its message for the next receive', async (t) => {
  const [a, b] = await jobFor(t, 2);
  await Promise.all([a.barrier(), b.barrier()]);
  const into = new Float64Array(1);
  const exchange = a.sendReceive(1, { to: 1, from: 1, into, timeout: 1 });
  await t.throwsAsync(exchange, { code: 'DAT_TIMEOUT_EXPIRED' });
  t.is((await b.sendReceive(2, { to: 0, from: 0 })).data, 1);
  t.deepEqual([(await a.receive()).data, into[0]], [2, 0]);
});

test.serial(
  'a receiver that takes nothing holds back its sender, but not collectives',
  async (t) => {
    const worlds = await jobFor(t, 2);
    const [a, b] = worlds;
    let done = 0;
    const sends = range(quickOrFull(1500, 3000)).map((i) =>
      a.send(new Int32Array(256).fill(i), { to: 1 }).then(() => done++),
    );
    t.true(await isPending(Promise.all(sends), worlds));
    t.true(done > 0 && done * 1024 <= 256 * 1024, `${done} messages of 1 KiB are at the receiver`);
    const order = [];
    while (order.length < sends.length) order.push((await b.receive()).data[255]);
    t.deepEqual(order, range(sends.length));
  },
);

test.serial('a message can be received past a backlog that has used all the credit', async (t) => {
  const [a, b] = await jobFor(t, 2);
  const sends = range(500).map((tag) => a.send(new Uint8Array(4096), { to: 1, tag }));
  for (const tag of range(500).reverse()) t.is((await b.receive({ tag })).tag, tag);
  await Promise.all(sends);
});

test.serial(
  'a wait that is called off takes no message; a send that has started goes on',
  async (t) => {
    const worlds = await jobFor(t, 2);
    const [a, b] = worlds;
    const controller = new AbortController();
    const { signal } = controller;
    const waits = [a.send('never', { to: 1, signal }), b.receive({ signal }), b.probe({ signal })];
    controller.abort();
    for (const error of await Promise.all(
      waits.map((wait) => t.throwsAsync(wait, { code: 'DAT_ABORT' })),
    )) {
      t.is(error.completion, undefined);
    }
    await t.throwsAsync(b.receive({ timeout: 1 }), { code: 'DAT_TIMEOUT_EXPIRED' });
    await onEach(worlds, (world) => world.barrier());
    const late = await t.throwsAsync(a.send(random(LARGE), { to: 1, timeout: 1 }));
    t.is((await b.receive()).data.length, LARGE);
    await late.completion;
  },
);

test.serial('communicators keep their messages apart, and number their own ranks', async (t) => {
  const worlds = await jobFor(t, 2);
  const [a, b] = await onEach(worlds, (world) => world.split(0, { key: -world.rank }));
  await worlds[0].send('world', { to: 1 });
  await a.send('split', { to: 0 });
  t.deepEqual(await b.receive(), { data: 'split', from: 1, tag: 0 });
  const unmet = b.receive();
  await Promise.all([a.close(), a.close(), b.close()]);
  await t.throwsAsync(unmet, { message: /communicator has been closed/ });
  await t.throwsAsync(a.barrier(), { code: 'DAT_INVALID_STATE' });
  t.is((await worlds[1].receive()).data, 'world');
});

test.serial('ranks connect on first use, once, even when both begin together', async (t) => {
  const worlds = await jobFor(t, 4);
  // On a slow machine, a rank would otherwise wait long enough to connect to the next.
  for (const { job } of worlds) job.waitCheck.cancel();
  t.deepEqual(worlds.map(connectionsOf), [0, 0, 0, 0]);
  const pair = [worlds[1], worlds[3]];
  const got = await onEach(pair, (w) =>
    w.sendReceive(w.rank, { to: w.rank ^ 2, from: w.rank ^ 2 }),
  );
  t.deepEqual(
    got.map(({ data }) => data),
    [3, 1],
  );
  await until(() => pair.every((world) => connectionsOf(world) <= 1));
  t.deepEqual(worlds.map(connectionsOf), [0, 1, 0, 1]);
});

test.serial('finalize lets sends finish, and tells a rank that waits for more', async (t) => {
  const [a, b] = await jobFor(t, 2);
  const data = random(LARGE);
  const sent = a.send(data, { to: 1 });
  const unmet = a.receive();
  const finalized = a.finalize();
  await t.throwsAsync(unmet, { message: /finalize\(\) has been called/ });
  await t.throwsAsync(a.send(1, { to: 1 }), { code: 'DAT_INVALID_STATE' });
  t.true((await b.receive({ from: 0 })).data.equals(data));
  await t.throwsAsync(b.receive({ from: 0 }), {
    message: /Rank 0 has called finalize\(\) without/,
  });
  await t.throwsAsync(b.send(data, { to: 0 }), { message: /Rank 0 finalized/ });
  await Promise.all([sent, finalized, b.finalize(), a.finalize()]);
  t.false(adapterOf(a).isOpen);
});

test.serial(
  'a rank that vanishes unseen by the launcher is named, and every call rejects',
  async (t) => {
    const worlds = await jobFor(t, 3, { quietLauncher: true });
    const [a, b, c] = worlds;
    await Promise.all([b.send(1, { to: 2 }), c.receive()]);
    const calls = [a.receive(), a.probe({ timeout: 600_000 }), b.send(random(LARGE), { to: 2 })];
    calls.push(b.sendReceive(random(LARGE), { to: 2, from: 2 }), b.barrier(), b.allGather(1));
    adapterOf(c).close();
    const told = {
      name: 'RankFailedError',
      message: /^The job has failed: rank 2 was lost to rank 1/,
    };
    for (const call of calls.reverse()) t.is((await t.throwsAsync(call, told)).rank, 2);
    await t.throwsAsync(a.send(1, { to: 1 }), told);
    t.throws(() => a.progress(), told);
  },
);

test.serial('an array that a call has made can be transferred', async (t) => {
  await onEach(await jobFor(t, 2, { links: ['tcp'] }), async (world) => {
    const { data } = await world.sendReceive(new Uint8Array(LARGE), { to: 1 - world.rank });
    for (const array of [data, await world.allReduce(data, 'sum')]) {
      structuredClone(array, { transfer: [array.buffer] });
      t.is(array.length, 0);
    }
  });
});

test.serial('a wait for any rank ends when all the others have finalized', async (t) => {
  const [first, ...others] = await jobFor(t, quickOrFull(2, 4));
  const waiting = first.receive();
  const early = await t.throwsAsync(others[0].finalize({ timeout: 1 }), {
    code: 'DAT_TIMEOUT_EXPIRED',
  });
  const ends = [early.completion, ...others.map((world) => world.finalize())];
  await t.throwsAsync(waiting, { message: /Every other rank has called finalize/ });
  await Promise.all([...ends, first.finalize()]);
});

test.serial('a long backlog of sends to oneself is received, last first', async (t) => {
  const [world] = await jobFor(t, 1);
  const tags = range(quickOrFull(5500, 8000));
  const sends = tags.map((tag) => world.send(tag, { to: 0, tag }));
  const messages = await Promise.all(tags.toReversed().map((tag) => world.receive({ tag })));
  t.true(messages.every(({ data }, i) => data === tags.length - 1 - i));
  await Promise.all(sends);
});

test.serial('a sendReceive whose receive fails has finished with its data', async (t) => {
  const [a, b] = await jobFor(t, 2);
  const data = new Int32Array(10_000).fill(1);
  const failure = failureOf(a.sendReceive(data, { to: 1, from: 1, into: new Int32Array(1) }));
  await b.send(new Int32Array(2), { to: 0 });
  t.is((await failure).code, 'DAT_LENGTH_ERROR');
  data.fill(666);
  const [message] = await Promise.all([b.receive(), a.receive()]);
  t.deepEqual(message.data, new Int32Array(10_000).fill(1));
});

test.serial('receives can be withdrawn from anywhere in the list', async (t) => {
  const [a, b] = await jobFor(t, 2);
  const controllers = range(6).map(() => new AbortController());
  const outcomes = controllers.map(({ signal }) =>
    b.receive({ signal }).then(
      ({ data }) => data,
      () => '-',
    ),
  );
  for (const index of [5, 2, 0]) controllers[index].abort();
  for (const value of 'abc') await a.send(value, { to: 1 });
  t.is((await Promise.all(outcomes)).join(''), '-a-bc-');
});

test.serial("a lone rank's loop of calls lets the event loop turn", async (t) => {
  const [world] = await jobFor(t, 1);
  t.true(await yieldsToEventLoop(() => world.barrier()));
  t.true(await yieldsToEventLoop(() => world.send(0, { to: null })));
  t.true(await yieldsToEventLoop(() => world.receive({ from: null })));
  t.true(await yieldsToEventLoop(() => world.sendReceive(0, { to: null, from: null })));
  const window = await world.createWindow(Int32Array, 1);
  t.true(await yieldsToEventLoop(() => window.get({ from: 0, length: 0 })));
  t.true(await yieldsToEventLoop(() => window.put(0, { to: null })));
  await window.close();
});
