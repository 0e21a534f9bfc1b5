/** Calls that come back into a channel from its own handlers, or that pile up behind a peer. */
import test from 'ava';
import { retry } from 'rxjs';
import { failureOf, range, until, yieldsToEventLoop } from '../../helpers.js';
import { fullMatrix, quickOrFull } from '../../matrix.js';
import { collect, MiB, numbered, numberOf, Rig } from './suite/rig.js';

const ignore = () => undefined;

for (const link of quickOrFull(['tcp'], ['shm', 'tcp'])) {
  const check = (title, body) =>
    test.serial(`${link}: ${title}`, (t) => Rig.run(link, (rig) => body(t, rig)));

  check('a placer that aborts its receive leaves the message to the next', async (t, rig) => {
    for (const size of [4, MiB]) {
      const [a, b] = await rig.pair();
      const controller = new AbortController();
      const into = () => void controller.abort();
      const aborted = failureOf(b.receive({ signal: controller.signal, into }));
      const next = b.receive();
      await a.send(numbered(7, size));
      t.deepEqual([(await aborted).code, numberOf(await next)], ['DAT_ABORT', 7]);
    }
  });

  check('a placer that unsubscribes loses none of the batch', async (t, rig) => {
    const [a, b] = await rig.pair();
    for (const i of range(4)) await a.send(numbered(i));
    await a.close();
    const seen = [];
    let asked = 0;
    const into = () => void (++asked === 3 && subscription.unsubscribe());
    const subscription = b.consume((batch) => seen.push(...batch), { batch: 9, into }).subscribe();
    await until(() => subscription.closed);
    t.deepEqual([...seen, ...(await collect(b))].map(numberOf), range(4));
  });

  check("a handler's error can be answered by subscribing again", async (t, rig) => {
    for (const fail of [() => JSON.parse(''), () => Promise.reject(new Error('bad'))]) {
      const [a, b] = await rig.pair();
      for (const i of range(2)) await a.send(numbered(i));
      const next = await new Promise((resolve, reject) => {
        const again = () => b.consume(numberOf).subscribe({ next: resolve, error: reject });
        b.consume(fail).subscribe({ error: again });
      });
      t.is(next, 1);
    }
  });

  check('a receive aborted after a close says when its memory is free', async (t, rig) => {
    const [a, b] = await rig.pair();
    const source = Buffer.alloc(quickOrFull(16, 64) * MiB, 1);
    const sink = Buffer.alloc(source.length);
    a.register(source);
    b.register(sink);
    const controller = new AbortController();
    const failure = failureOf(b.receive({ into: sink, signal: controller.signal }));
    void a.send(source);
    await until(() => sink[1000] !== 0, 0);
    const closed = b.close();
    controller.abort();
    await (await failure).completion?.catch(ignore);
    sink.fill(7);
    await closed;
    t.false(sink.includes(1));
  });

  check('a flush that is given up takes no room among the waiting sends', async (t, rig) => {
    const [a, b] = await rig.pair({ window: 1, maxBufferedAmount: 2 * 64 });
    const onOffer = a.send(new Uint8Array(MiB / 2));
    await failureOf(a.flush({ timeout: 1 }));
    const queued = a.send([]);
    await failureOf(a.flush({ timeout: 1 }));
    const sends = [onOffer, queued, a.send([])];
    await t.notThrowsAsync(Promise.all([...sends, ...sends.map(() => b.receive())]));
  });

  check('an end that is given up still goes', async (t, rig) => {
    const [a, b] = await rig.pair({ window: 1 });
    void [a.send([]), a.send([])];
    for (let i = 0; i < 3; i++) await failureOf(a.end({ timeout: 1 }));
    const [messages] = await Promise.all([collect(b), a.end()]);
    t.is(messages.length, 2);
  });

  check('a loop of calls that the peer makes end at once still yields', async (t, rig) => {
    const [a, b] = await rig.pair({ maxMessageSize: 4 }, {});
    await Promise.all([a.send(numbered(1)), a.end()]);
    t.true(await yieldsToEventLoop(() => b.send(new Uint8Array(5))));
    t.true(await yieldsToEventLoop(() => b.receive({ into: new Uint8Array(1) })));
    await b.receive();
    t.true(await yieldsToEventLoop(() => b.receive()));
    t.true(await yieldsToEventLoop(() => collect(b)));
  });

  check("a receive from a stream's last handler learns of the end", async (t, rig) => {
    for (const ending of ['end', 'close', 'abort']) {
      const [a, b] = await rig.pair();
      await a[ending]();
      const { code } = await new Promise((resolve) => {
        const receive = () => resolve(failureOf(b.receive()));
        b.messages$.subscribe({ complete: receive, error: receive });
      });
      t.is(code, `DAT_CONNECTION_EVENT_${ending === 'abort' ? 'BROKEN' : 'DISCONNECTED'}`);
    }
  });

  check('a stream that retries a large message which never fits still yields', async (t, rig) => {
    const [a, b] = await rig.pair();
    const ENOUGH = 20_000;
    let asked = 0;
    const askedByNextTurn = new Promise((resolve) => {
      const into = () => {
        if (++asked === 1) setImmediate(() => resolve(asked));
        return new Uint8Array(1);
      };
      b.consume(ignore, { into }).pipe(retry(ENOUGH)).subscribe({ error: ignore });
    });
    void a.send(new Uint8Array(100_000));
    t.true((await askedByNextTurn) < ENOUGH);
    b.abort();
  });

  check('an unhandled receive whose message does not fit breaks the channel', async (t, rig) => {
    const [a, b] = await rig.pair();
    void b.receive({ into: new Uint8Array(1) });
    await a.send(new Uint8Array(2));
    t.deepEqual([await b.closed, b.error.code], ['broken', 'DAT_LENGTH_ERROR']);
  });

  check('a flush that waits for room holds up neither an end nor a close', async (t, rig) => {
    for (const ending of ['end', 'close']) {
      const [a] = await rig.pair({ window: 1 });
      t.deepEqual([a.trySend([]), a.trySend([])], [true, false]);
      const flushed = a.flush();
      await failureOf(a.flush({ timeout: 20 }));
      await Promise.all([a[ending](), flushed]);
      if (ending === 'close') t.true(await yieldsToEventLoop(() => a.flush()));
    }
  });

  // These take more than 65,536 failed sends each.
  if (!fullMatrix) continue;

  check(
    'sends that time out in such numbers that the channel breaks all settle',
    async (t, rig) => {
      const [a] = await rig.pair({ window: 1 });
      await a.send([]);
      const failures = range(66_000).map(() => failureOf(a.send([], { timeout: 1 })));
      const completions = (await Promise.all(failures)).map(({ completion }) => completion);
      await Promise.allSettled(new Set(completions));
      t.false(a.isOpen);
    },
  );

  check("a loop that never yields is ended by the peer's limit", async (t, rig) => {
    const [, b] = await rig.pair({ maxMessageSize: 1 }, {});
    for (let i = 0; b.isOpen && i < 70_000; i++) void b.send(numbered(i));
    t.is(b.error?.code, 'DAT_LENGTH_ERROR');
  });
}
