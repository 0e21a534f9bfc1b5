/** What shows only in a process of its own, or is the same on every adapter. */
import test from 'ava';
import { connect, connect$, listen } from 'udapl/channel';
import { encodeGreeting } from '../../../dist/protocols/channel/private-data.js';
import { checkSettings } from '../../../dist/protocols/channel/settings.js';
import { pattern } from '../../helpers.js';
import { assertBytes, MiB, Rig } from './suite/rig.js';

const check = (title, body) => test(title, (t) => Rig.run('shm', (rig) => body(t, rig)));

async function meet(rig, options, name, ...args) {
  const server = await rig.listen(options);
  const program = rig.start(name, server.port, ...args);
  return { ...program, channel: await rig.accept(server) };
}

check('both heaps stay flat while a fast sender feeds a slow consumer', async (t, rig) => {
  // 20 MB pass through each.
  const [total, options] = [5000, { window: MiB / 4 }];
  const sender = await meet(rig, options, 'flood', total);
  const consumer = await meet(rig, options, 'dawdle', total);
  for await (const { data } of sender.channel) await consumer.channel.send(data);
  await consumer.channel.close();
  for (const { line, status } of [sender, consumer]) {
    const growth = Number(await line());
    t.true(growth < 4 * MiB, `it grew by ${growth} bytes`);
    t.is(await status, 0);
  }
});

check('a channel works in a worker, whose process ends once it has closed', async (t, rig) => {
  const { channel, status } = await meet(rig, {}, 'echoInWorker');
  for (const size of [5, MiB]) {
    const [{ data }] = await Promise.all([channel.receive(), channel.send(pattern(size))]);
    assertBytes(data, pattern(size));
  }
  await channel.close();
  t.is(await status, 0);
});

check('loops of sends and receives leave timers their turns', async (t, rig) => {
  const { channel, status } = await meet(rig, {}, 'hog');
  channel.consume(({ data }) => channel.send(data)).subscribe({ error: () => undefined });
  t.is(await status, 0);
});

check('a stalled handshake makes way early for a client that waits', async (t, rig) => {
  const server = await rig.listen({ backlog: 1, handshakeTimeout: 20_000 });
  const stalled = rig.bareEndpoint();
  await stalled.connect({ port: server.port, privateData: encodeGreeting(checkSettings({}), rig.adapter) });
  await Promise.all([rig.connect(server, { timeout: 18_000 }), rig.accept(server)]);
  await stalled.closed;
  t.is(stalled.state, 'disconnected');
});

const naming = (name) => ({ code: 'DAT_INVALID_PARAMETER', message: new RegExp(name) });

test('a bad option is refused by name', async (t) => {
  const shared = {
    adapter: 5,
    token: '',
    window: 0,
    maxMessageSize: 2 ** 32,
    keepAlive: 1,
    widow: 1,
  };
  for (const [name, value] of Object.entries({ ...shared, backlog: 0, handshakeTimeout: 0.5 })) {
    await t.throwsAsync(listen({ adapter: 'soft', [name]: value }), naming(name));
  }
  for (const [name, value] of Object.entries({ ...shared, port: 0, timeout: -1, host: '' })) {
    await t.throwsAsync(connect({ adapter: 'soft', port: 1, [name]: value }), naming(name));
  }
  t.throws(() => connect$({ port: 1, signal: AbortSignal.abort() }), naming('signal'));
});

check('a bad argument is refused by name, and the channel goes on', async (t, rig) => {
  const [a, b] = await rig.pair();
  for (const payload of ['text', new ArrayBuffer(1), [1], undefined]) {
    await t.throwsAsync(a.send(payload), naming('typed array'));
    t.throws(() => a.trySend(payload), naming('typed array'));
  }
  for (const [name, value] of Object.entries({ into: [], headSize: 8, borrow: 1, timeout: '1' })) {
    await t.throwsAsync(b.receive({ [name]: value }), naming(name));
  }
  for (const [name, value] of Object.entries({ concurrency: 0, batch: 0, into: pattern(1) })) {
    t.throws(() => b.consume(() => undefined, { [name]: value }), naming(name));
  }
  t.throws(() => b.duplex({ allowHalfOpen: 1 }), naming('allowHalfOpen'));
  await t.throwsAsync(a.send([], { timeOut: 1 }), naming('timeOut'));
  t.throws(() => b.consume(), naming('handler'));
  for (const call of ['flush', 'end', 'close']) {
    await t.throwsAsync(a[call]({ timeOut: 1 }), naming('timeOut'));
  }
  await a.send(pattern(3));
  assertBytes((await b.receive()).data, pattern(3));
});
