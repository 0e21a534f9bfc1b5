/** What other nodes, getters, fake timers and async context must not be able to do to a port. */
import { AsyncLocalStorage } from 'node:async_hooks';
import test from 'ava';
import { firstValueFrom, lastValueFrom } from 'rxjs';
import { discoverFabric } from 'udapl/mad';
import { runProgram } from '../../dat/helpers.js';
import { range, until } from '../../helpers.js';
import { detach, shrunk } from '../../hostile.js';
import { fullMatrix } from '../../matrix.js';
import { replyTo, requestOf, setUp } from '../fake-driver.js';

const REQUEST = { managementClass: 9, attribute: 1 };
const run = (name) => runProgram('../../mad/programs/unwatched', [name]);
const statusOf = ({ bytes }) => bytes.readUInt16BE(4);

test('the silence or the refusal of a node is a warning if nobody looks', async (t) => {
  const { status, stderr } = await run('failures');
  t.is(status, 0);
  t.regex(stderr, /UDAPL_UNHANDLED.*DAT_TIMEOUT_EXPIRED.*LID \d/);
});

if (fullMatrix) {
  test('a mistake is an unhandled rejection if nobody looks', async (t) => {
    t.like(await run('mistake'), { status: 1 });
  });

  test('requests time out and are served under fake timers, and afterwards', async (t) => {
    t.deepEqual(await run('fakeTimers'), { status: 0, stdout: 'done', stderr: '' });
  });
}

test('a service keeps the process alive, unless it is unreferenced', async (t) => {
  t.deepEqual(await run('references'), { status: 0, stdout: 'alive\nunreferenced', stderr: '' });
});

test('a subscriber that serves again when its device closes is refused, and ends nothing', async (t) => {
  const { device, log } = setUp(t);
  let refusal;
  const complete = () => {
    try {
      device.serve({ managementClass: 10 });
    } catch (error) {
      refusal = error;
      throw error;
    }
  };
  device.serve({ managementClass: 9 }).requests$.subscribe({ complete });
  device.close();
  await until(() => refusal !== undefined);
  t.is(refusal.code, 'DAT_INVALID_HANDLE');
  t.is(log.at(-1), 'close 1');
});

test('a target that changes during a call does not move the reset to another node', async (t) => {
  const { port, sent } = setUp(t, { respond: replyTo });
  const target = { lid: 1 };
  const counters = port.portCounters(target, 1, { reset: true });
  target.lid = 2;
  await counters;
  t.deepEqual(
    sent.map(({ to }) => to.lid),
    [1, 1],
  );
});

test('each option and each field is read once', async (t) => {
  const { device, port, deliver, sent } = setUp(t, { respond: replyTo });
  const reads = [];
  const counted = (values) => {
    const names = [];
    reads.push([names, Object.keys(values)]);
    return new Proxy(values, {
      get: (_, name) => (name in values && names.push(name), values[name]),
    });
  };
  const data = new Uint8Array(1);
  await port.nodeInfo(counted({ path: [1] }), counted({ timeout: 60_000, managementKey: 1n }));
  await port.portCounters(counted({ lid: 1 }), 1, counted({ reset: true }));
  await port.request(counted({ lid: 1 }), counted({ ...REQUEST, data }), counted({ retries: 9 }));
  await discoverFabric(port, counted({ retries: 9 }));
  port.send(counted({ gid: '::1' }), counted(REQUEST));
  device.serve(counted({ managementClass: 9, handler: () => counted({ status: 7, data }) }));
  deliver(requestOf());
  await until(() => statusOf(sent.at(-1)) === 7);
  for (const [names, all] of reads) t.deepEqual(names.sort(), all.sort());
});

test('nothing is sent through a port that a getter has closed', async (t) => {
  const closing = (device, object, name, value) =>
    Object.defineProperty(object, name, { get: () => (device.close(), value) });
  for (const argumentsFor of [
    (device) => [closing(device, {}, 'lid', 1), REQUEST],
    (device) => [{ lid: 1 }, closing(device, { ...REQUEST }, 'modifier', 1)],
    (device) => {
      const signal = closing(device, new AbortController().signal, 'aborted', false);
      return [{ lid: 1 }, REQUEST, { signal, timeout: 1, retries: 0 }];
    },
  ]) {
    const { device, port, sent } = setUp(t);
    await t.throwsAsync(port.request(...argumentsFor(device)), { code: 'DAT_INVALID_HANDLE' });
    t.deepEqual(sent, []);
  }
});

test('data that is detached or has shrunk is refused, and nothing is sent', async (t) => {
  const { device, port, deliver, sent } = setUp(t);
  const service = device.serve({ managementClass: 9 });
  deliver(requestOf());
  const incoming = await firstValueFrom(service.requests$);
  const detached = [new Uint8Array(8), new DataView(new ArrayBuffer(8))].map(detach);
  const refusal = { code: 'DAT_INVALID_PARAMETER' };
  for (const data of [shrunk(Uint8Array, 8, 4), ...detached]) {
    t.throws(() => port.send({ lid: 1 }, { ...REQUEST, data }), refusal);
    t.throws(() => incoming.reply({ data }), refusal);
    await t.throwsAsync(port.request({ lid: 1 }, { ...REQUEST, data }), refusal);
  }
  t.deepEqual(sent, []);
});

test("a request's data can be transferred, and the request still declined", async (t) => {
  const { device, deliver, sent } = setUp(t);
  const service = device.serve({ managementClass: 9 });
  deliver(requestOf().fill(0xab, 24));
  const request = await firstValueFrom(service.requests$);
  detach(request.data);
  request.decline();
  t.deepEqual([statusOf(sent[0]), sent[0].bytes[24]], [0x0c, 0xab]);
});

test('one sender cannot fill a service for the others, and many cannot pass its bound', (t) => {
  for (const options of [{}, { handler: () => new Promise(() => {}) }]) {
    const { device, deliver, sent } = setUp(t);
    device.serve({ managementClass: 9, ...options });
    for (const lid of [...Array(257).fill(1), ...Array(5).fill(2)]) {
      deliver(requestOf(), { from: { lid } });
    }
    for (const index of range(253)) deliver(requestOf(), { from: { lid: 3 + index } });
    t.deepEqual(
      sent.map(({ to }) => to.lid),
      [1, 2, 255],
    );
  }
});

test('the handler and each subscriber keep their async context', async (t) => {
  const { device, deliver } = setUp(t);
  const storage = new AsyncLocalStorage();
  const seen = [];
  const note = () => (seen.push(storage.getStore()), 'declined');
  const service = storage.run('handler', () => device.serve({ managementClass: 9, handler: note }));
  for (const name of ['first', 'second']) {
    storage.run(name, () => service.requests$.subscribe({ next: note, complete: note }));
  }
  storage.run('other', () => deliver(requestOf()));
  await until(() => seen.length === 3);
  storage.run('other', () => service.close());
  await lastValueFrom(service.requests$, { defaultValue: undefined });
  t.deepEqual(seen, ['handler', 'first', 'second', 'first', 'second']);
});
