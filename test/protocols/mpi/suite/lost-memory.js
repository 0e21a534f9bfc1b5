/** An array that is detached or shrunk fails its call, and no rank gets a part of it or waits. */
import test from 'ava';
import { failureOf, range, until } from '../../../helpers.js';
import { quickOrFull } from '../../../matrix.js';
import {
  fill,
  gone,
  isIntact,
  LENGTHS,
  LOSSES,
  numbers,
  outcomeOf,
  outcomesOf,
  resizable,
} from '../hostile.js';
import { jobFor, LINKS, onEach } from '../jobs.js';

const INVALID = 'DAT_INVALID_PARAMETER';
const WITHDRAWN = 'DAT_DTO_ERR_REMOTE_RESPONDER';
const JOB_FAILED = 'DAT_CONNECTION_EVENT_BROKEN';
const losses = Object.entries(LOSSES);
const RENDEZVOUS_LENGTHS = quickOrFull([LENGTHS.long], [LENGTHS.long, LENGTHS.huge]);

/** The next message from `sender` is the one that is sent now. */
async function isInStep(t, sender, receiver) {
  const [{ data }] = await Promise.all([
    receiver.receive({ from: sender.rank }),
    sender.send('next', { to: receiver.rank }),
  ]);
  t.is(data, 'next');
}

test.serial('every call refuses an array that has gone, and does nothing', async (t) => {
  const worlds = await jobFor(t, 2);
  const [a, b] = worlds;
  const [window] = await onEach(worlds, (world) => world.createWindow(Float64Array, 4));
  const good = numbers(4);
  const calls = [
    ...[0, 1].flatMap((to) => [
      (bad) => a.send(bad, { to }),
      (bad) => a.send({ nested: [bad] }, { to }),
      (bad) => a.receive({ from: to, into: bad }),
      (bad) => a.sendReceive(bad, { to, from: to }),
      (bad) => a.sendReceive(good, { to, from: to, into: bad }),
      (bad) => window.put(bad, { to }),
      (bad) => window.get({ from: to, into: bad }),
    ]),
    ...['broadcast', 'gather', 'allGather', 'scatter', 'allToAll'].flatMap((name) => [
      (bad) => a[name](bad),
      (bad) => a[name]([good, bad]),
      (bad) => a[name](good, { into: bad }),
    ]),
    ...['reduce', 'allReduce', 'scan', 'exclusiveScan', 'reduceScatter'].flatMap((name) => [
      (bad) => a[name](bad, 'sum'),
      (bad) => a[name]({ bad }, (left) => left),
      (bad) => a[name](good, 'sum', { into: bad }),
    ]),
    (bad) => a.createWindow(bad),
  ];
  for (const loss of ['detached', 'out of bounds']) {
    for (const call of calls) t.is(await outcomeOf(call(gone(loss))), INVALID, `${loss}: ${call}`);
  }
  t.is(await outcomeOf(a.send(new Proxy(good, {}), { to: 1 })), INVALID);
  for (const receiver of [a, b]) await isInStep(t, a, receiver);
  t.deepEqual(await onEach(worlds, (world) => world.allReduce(1, 'sum')), [2, 2]);
});

// Both links, since over shared memory a long send is exposed at its call.
for (const link of ['shm', 'tcp']) {
  const options = { links: [link] };
  const exposesSends = link === 'shm';

  test.serial(`${link}: a send that loses its array is whole, or both calls fail`, async (t) => {
    const worlds = await jobFor(t, 2, options);
    const [a] = worlds;
    await isInStep(t, a, worlds[1]);
    for (const receiver of worlds) {
      for (const [, { make, lose }] of losses) {
        for (const length of RENDEZVOUS_LENGTHS) {
          const data = fill(make(length), 1);
          const sent = a.send(data, { to: receiver.rank });
          t.is((await receiver.probe()).length, length);
          lose(data);
          const received = receiver.receive();
          if (exposesSends && receiver !== a) {
            t.true(isIntact((await received).data, length, 1));
            await sent;
          } else t.deepEqual(await outcomesOf(sent, received), [INVALID, WITHDRAWN]);
          await isInStep(t, a, receiver);
        }
      }
    }
  });

  for (const [name, { make, lose }] of losses) {
    test.serial(`${link}: a short send is ${name} while it waits to connect`, async (t) => {
      const [a, b] = await jobFor(t, 2, options);
      const data = fill(make(4), 1);
      const sends = [numbers(4, 0), data, numbers(4, 2)].map((each) => a.send(each, { to: 1 }));
      lose(data);
      t.deepEqual(await outcomesOf(...sends), ['ok', INVALID, 'ok']);
      t.true(isIntact((await b.receive()).data, 4, 0));
      t.is(await outcomeOf(b.receive()), WITHDRAWN);
      t.true(isIntact((await b.receive()).data, 4, 2));
    });
  }

  test.serial(
    `${link}: in a burst, each message is whole and in its place, or fails`,
    async (t) => {
      const [a, b] = await jobFor(t, 2, options);
      await isInStep(t, a, b);
      const sends = range(quickOrFull(160, 400)).map((seed) => {
        const data = numbers(seed < 100 ? 1 : 2000, seed);
        const sent = outcomeOf(a.send(data, { to: 1 }));
        if (seed % 2 === 0) LOSSES.detached.lose(data);
        return sent;
      });
      for (const [seed, sent] of sends.entries()) {
        const { data, code } = await b.receive().catch((error) => error);
        if ((await sent) === 'ok') t.true(isIntact(data, seed < 100 ? 1 : 2000, seed));
        else t.deepEqual([await sent, code, seed % 2], [INVALID, WITHDRAWN, 0]);
      }
    },
  );

  test.serial(`${link}: a send moves the length that its array had at the call`, async (t) => {
    const [a, b] = await jobFor(t, 2, options);
    for (const length of [LENGTHS.short, LENGTHS.long]) {
      const data = fill(new Float64Array(resizable(length)), 1);
      const sent = a.send(data, { to: 1 });
      data.buffer.resize(16 * length);
      t.true(isIntact((await b.receive()).data, length, 1));
      await sent;
    }
  });

  test.serial(`${link}: a receive that loses its array unmatched keeps the message`, async (t) => {
    const worlds = await jobFor(t, 2, options);
    const [a] = worlds;
    for (const receiver of worlds) {
      for (const [name, { make, lose }] of losses) {
        for (const length of [0, LENGTHS.short, LENGTHS.long]) {
          if (length === 0 && name !== 'detached') continue;
          const into = make(length);
          const received = outcomeOf(receiver.receive({ into }));
          lose(into);
          const sent = a.send(numbers(length), { to: receiver.rank });
          t.is(await received, name === 'shortened' ? 'DAT_LENGTH_ERROR' : INVALID);
          t.true(isIntact((await receiver.receive()).data, length));
          await sent;
        }
      }
    }
  });

  test.serial(`${link}: a receive that loses its array once matched fails alone`, async (t) => {
    const [a, b] = await jobFor(t, 2, options);
    for (const [, { make, lose }] of losses) {
      for (const length of RENDEZVOUS_LENGTHS) {
        const sent = a.send(numbers(length), { to: 1 });
        await b.probe();
        const into = make(length);
        const received = b.receive({ into });
        const outcome = lose(into) ? INVALID : 'ok';
        t.deepEqual(await outcomesOf(sent, received), ['ok', outcome]);
        await isInStep(t, a, b);
      }
    }
  });

  test.serial(`${link}: a send from a window's memory outlasts the window`, async (t) => {
    const worlds = await jobFor(t, 2, options);
    const windows = await onEach(worlds, (world) => world.createWindow(Float64Array, 4000));
    const data = fill(windows[0].data, 1);
    const sent = worlds[0].send(data, { to: 1 });
    await onEach(windows, (window) => window.close());
    t.true(isIntact((await worlds[1].receive()).data, 4000, 1));
    await sent;
    await until(() => data[0] === 0);
  });

  test.serial(`${link}: a sendReceive whose send fails withdraws its receive`, async (t) => {
    const [a, b] = await jobFor(t, 2, options);
    const data = numbers(LENGTHS.long);
    const exchanged = a.sendReceive(data, { to: 1, from: 1 });
    LOSSES.detached.lose(data);
    t.deepEqual(await outcomesOf(exchanged, b.receive()), [INVALID, WITHDRAWN]);
    await isInStep(t, b, a);
  });

  test.serial(`${link}: a put or a get that loses its array fails alone`, async (t) => {
    const worlds = await jobFor(t, 2, options);
    // Over shared memory, an operation on memory that the window made would end inside its call.
    const windows = await onEach(worlds, (world) => world.createWindow(new Float64Array(4000)));
    const [window, theirs] = windows;
    fill(theirs.data, 7);
    for (const [, { make, lose }] of losses) {
      for (const length of [LENGTHS.short, LENGTHS.long]) {
        // They take every bounce buffer, so that the next two are queued.
        const ahead = range(64).map(() => window.get({ from: 1, length: 1 }));
        const arrays = [fill(make(length), 1), make(length)];
        const calls = [window.put(arrays[0], { to: 1 }), window.get({ from: 1, into: arrays[1] })];
        arrays.forEach(lose);
        t.deepEqual(await outcomesOf(...calls), [INVALID, INVALID]);
        await Promise.all(ahead);
      }
      const into = make(LENGTHS.short);
      const started = window.get({ from: 1, into });
      lose(into);
      t.is(await outcomeOf(started), INVALID);
    }
    await onEach(windows, (each) => each.fence());
    t.true(isIntact(theirs.data, 4000, 7));
    await onEach(windows, (each) => each.close());
  });
}

for (const loser of [0, 1]) {
  const role = ['source', 'target'][loser];
  test.serial(`tcp: a ${role} that shrinks in mid-transfer fails the job`, async (t) => {
    const [a, b] = await jobFor(t, 2, { links: ['tcp'] });
    const { make, lose } = LOSSES.shortened;
    const arrays = [fill(make(2_000_000), 1), make(2_000_000)];
    await isInStep(t, a, b);
    const calls = [a.send(arrays[0], { to: 1 }), b.receive({ into: arrays[1] })];
    while (arrays[1][1000] === 0) for (const world of [a, b]) world.progress();
    t.is(arrays[1].at(-1), 0);
    lose(arrays[loser]);
    for (const call of calls) {
      const error = await t.throwsAsync(call, { code: JOB_FAILED, message: /resized an array/ });
      t.is(error.rank, loser);
    }
  });
}

test.serial(`tcp: no body takes the place of one that was lost behind another`, async (t) => {
  const [a, b] = await jobFor(t, 2, { links: ['tcp'] });
  await isInStep(t, a, b);
  const into = new Float64Array(2_000_000);
  const arrays = [fill(LOSSES.shortened.make(into.length), 0), numbers(4000, 1), numbers(4000, 2)];
  const receives = [b.receive({ into }), b.receive(), b.receive()];
  const sends = arrays.map((data) => a.send(data, { to: 1 }));
  while (into[1000] === 0) for (const world of [a, b]) world.progress();
  LOSSES.detached.lose(arrays[1]);
  const error = await t.throwsAsync(receives[1], { code: JOB_FAILED });
  t.is(error.rank, 0);
  t.is((await outcomesOf(...sends))[1], JOB_FAILED);
});

test.serial('shm: a target that shrinks in mid-transfer fails alone', async (t) => {
  const [a, b] = await jobFor(t, 2, { links: ['shm'] });
  const { make, lose } = LOSSES.shortened;
  const into = make(2_000_000);
  await isInStep(t, a, b);
  const calls = [a.send(fill(make(into.length), 1), { to: 1 }), b.receive({ into })];
  while (into[1000] === 0) b.progress();
  t.is(into.at(-1), 0);
  lose(into);
  t.deepEqual(await outcomesOf(...calls), ['ok', INVALID]);
  await isInStep(t, a, b);
});

test.serial('shm: a registered source that is detached all the same fails the job', async (t) => {
  const [a, b] = await jobFor(t, 2, { links: ['shm'] });
  const memory = new WebAssembly.Memory({ initial: 2, maximum: 3 });
  await isInStep(t, a, b);
  const sent = a.send(new Uint8Array(memory.buffer), { to: 1 });
  memory.grow(1);
  await outcomeOf(b.receive());
  await t.throwsAsync(sent, { code: JOB_FAILED, message: /rank 0 transferred or resized/ });
});

/** By name, a call on three ranks, and how many times as long as its input its result is. */
const COLLECTIVES = {
  broadcast: [(world, data, options) => world.broadcast(data, options), 1],
  reduce: [(world, data, options) => world.reduce(data, 'sum', options), 1],
  allReduce: [(world, data, options) => world.allReduce(data, 'sum', options), 1],
  scan: [(world, data, options) => world.scan(data, (x, y) => x + y, options), 1],
  gather: [(world, data, options) => world.gather(data, options), 3],
  allGather: [(world, data, options) => world.allGather(data, options), 3],
  scatter: [(world, data, options) => world.scatter(data, options), 1 / 3],
  allToAll: [(world, data, options) => world.allToAll(data, options), 1],
  reduceScatter: [(world, data, options) => world.reduceScatter(data, 'sum', options), 1 / 3],
};

for (const [index, [name, [call, growth]]] of Object.entries(COLLECTIVES).entries()) {
  test.serial(`a rank that loses an array in ${name} fails the job`, async (t) => {
    let round = index;
    for (const length of quickOrFull([index % 3 ? 6 : 15_000], [6, 15_000])) {
      const run = (worlds, arraysOf) =>
        worlds.map((world) => {
          const [data, into] = arraysOf(world.rank);
          return call(world, fill(data, world.rank), { into });
        });
      const plain = () => [length, length * growth].map((count) => new Float64Array(count));
      const expected = await Promise.all(run(await jobFor(t, 3), plain));
      for (const role of quickOrFull([index % 2], [0, 1])) {
        // A new job has no connections, so no collective can end within its call.
        const worlds = await jobFor(t, 3, { links: [LINKS[(round >> 1) % LINKS.length]] });
        const { make, lose } = losses[round++ % 3][1];
        const own = [make(length), make(length * growth)];
        const calls = run(worlds, (rank) => (rank === 0 ? own : plain()));
        t.true(lose(own[role]));
        const [first, ...others] = await Promise.allSettled(calls);
        t.is(first.reason?.code, INVALID);
        for (const [other, { status, value, reason }] of others.entries()) {
          if (status === 'rejected') t.deepEqual([reason.code, reason.rank], [JOB_FAILED, 0]);
          else t.deepEqual(value, expected[other + 1]);
        }
        for (const world of worlds) t.is(await outcomeOf(world.barrier()), JOB_FAILED);
      }
    }
  });
}

test.serial('a collective that waits its turn sends nothing of a lost array', async (t) => {
  const [a, b] = await jobFor(t, 2);
  const data = numbers(4);
  const barriers = [a.barrier(), b.barrier()];
  const calls = [a.broadcast(data), b.broadcast()];
  LOSSES.detached.lose(data);
  t.deepEqual(await outcomesOf(...calls), [INVALID, JOB_FAILED]);
  await Promise.allSettled(barriers);
});

test.serial('an operator that detaches its operand gives no rank a result', async (t) => {
  const [a, b] = await jobFor(t, 2);
  const data = numbers(4);
  const spoil = (left, right) => (LOSSES.detached.lose(data), left + right);
  const calls = [a.reduce(data, spoil, { root: 1 }), b.reduce(numbers(4), spoil, { root: 1 })];
  t.deepEqual(await outcomesOf(...calls), [INVALID, JOB_FAILED]);
});

test.serial('the arrays in a received value each have a buffer of their own', async (t) => {
  const worlds = await jobFor(t, 2);
  // Strings of several lengths put the arrays at aligned and unaligned places in the message.
  const parts = range(8).flatMap((length) => [
    'x'.repeat(length),
    numbers(3, length),
    Buffer.from('text'),
    Uint8Array.of(length),
    new DataView(Uint8Array.of(1, 2, length).buffer),
  ]);
  const [{ data }] = await Promise.all([worlds[1].receive(), worlds[0].send(parts, { to: 1 })]);
  const gathered = await onEach(worlds, (world) => world.allGather(parts));
  const reduced = await onEach(worlds, (world) => world.allReduce(parts, (left) => left));
  const values = [data, ...gathered.flat(), ...reduced];
  for (const value of values) t.deepEqual(value, parts);
  ownBuffers(t, values.flat().filter(ArrayBuffer.isView));
});

test.serial('each array that a call makes has a buffer of its own', async (t) => {
  const worlds = await jobFor(t, 3);
  const results = await onEach(worlds, async (world) => {
    const ring = { to: (world.rank + 1) % 3, from: (world.rank + 2) % 3 };
    const window = await world.createWindow(Uint8Array, 90_000);
    const made = [];
    for (const length of [0, 0, 3, 3, 90_000]) {
      const data = Buffer.alloc(length, 1);
      made.push(
        data,
        (await world.sendReceive(data, ring)).data,
        await world.broadcast(world.rank === 0 ? Buffer.alloc(length) : undefined),
        await world.allReduce(data, 'sum'),
        await world.scan(data, 'sum'),
        await world.scatter(data),
        ...(await world.allGather(data)),
        ...(await world.allToAll(data)),
        await window.get({ from: ring.to, length }),
      );
    }
    await window.close();
    return made;
  });
  ownBuffers(t, results.flat());
});

test.serial('a send that has failed stays failed when its buffer grows again', async (t) => {
  const [a, b] = await jobFor(t, 2);
  const buffer = new ArrayBuffer(1000, { maxByteLength: 1000 });
  const failure = failureOf(a.send(new Uint8Array(buffer), { to: 1 }));
  buffer.resize(0);
  t.is((await failure).code, 'DAT_INVALID_PARAMETER');
  buffer.resize(1000);
  await t.throwsAsync(b.receive(), { code: 'DAT_DTO_ERR_REMOTE_RESPONDER' });
});

function ownBuffers(t, views) {
  t.is(new Set(views.map(({ buffer }) => buffer)).size, views.length);
  t.true(views.every(({ buffer, byteLength }) => buffer.byteLength === byteLength));
}
