/** What shows only in a process of its own, or is the same on every adapter. */
import { execFile } from 'node:child_process';
import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { setTimeout } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import test from 'ava';
import { firstValueFrom } from 'rxjs';
import * as dat from 'udapl';
import { connect, connect$, DatError, listen } from 'udapl/channel';
import { injectFault } from 'udapl/testing';
import { encodeGreeting } from '../../../dist/protocols/messaging/private-data.js';
import { checkSettings } from '../../../dist/protocols/messaging/settings.js';
import { failureOf, pattern } from '../../helpers.js';
import { fullMatrix, quickOrFull } from '../../matrix.js';
import { assertBytes, MiB, Rig } from './suite/rig.js';

const check = (title, body) => test(title, (t) => Rig.run('shm', (rig) => body(t, rig)));
const checkInFullMatrix = fullMatrix ? check : () => undefined;

async function meet(rig, options, name, ...args) {
  const server = await rig.listen(options);
  const program = rig.start(name, server.port, ...args);
  return { ...program, channel: await rig.accept(server) };
}

checkInFullMatrix(
  'a tight ping-pong lets timers and another channel run, and ends when its peer is killed',
  async (t, rig) => {
    const busy = await meet(rig, {}, 'echo');
    const other = await meet(rig, {}, 'echo');
    let [trips, hasFailed] = [0, false];
    const failure = failureOf(
      (async () => {
        for (; ; trips++) {
          await busy.channel.send(Uint32Array.of(trips));
          const { data } = await busy.channel.receive();
          if (Buffer.from(data).readUInt32LE() !== trips) throw new Error(`Echo ${trips} is wrong`);
        }
      })(),
    ).finally(() => (hasFailed = true));
    for (let round = 0; !hasFailed && (round < 20 || trips < 20_000); round++) {
      await setTimeout(1);
      await other.channel.send(pattern(100));
      assertBytes((await other.channel.receive()).data, pattern(100));
    }
    busy.child.kill('SIGKILL');
    t.is((await failure).code, 'DAT_CONNECTION_EVENT_BROKEN');
  },
);

checkInFullMatrix(
  'both heaps stay flat while a fast sender feeds a slow consumer',
  async (t, rig) => {
    // 20 MB pass through each.
    const total = 5000;
    const options = { window: MiB / 4 };
    const sender = await meet(rig, options, 'flood', total);
    const consumer = await meet(rig, options, 'dawdle', total);
    for await (const { data } of sender.channel) await consumer.channel.send(data);
    await consumer.channel.close();
    for (const { line, status } of [sender, consumer]) {
      const growth = Number(await line());
      t.true(growth < 4 * MiB, `it grew by ${growth} bytes`);
      t.is(await status, 0);
    }
  },
);

check('a channel works in a worker, whose process ends once it has closed', async (t, rig) => {
  const { channel, status } = await meet(rig, {}, 'echoInWorker');
  for (const size of [5, MiB]) {
    const [{ data }] = await Promise.all([channel.receive(), channel.send(pattern(size))]);
    assertBytes(data, pattern(size));
  }
  await channel.close();
  t.is(await status, 0);
});

checkInFullMatrix('loops of sends and receives leave timers their turns', async (t, rig) => {
  const { channel, status } = await meet(rig, {}, 'hog');
  channel.consume(({ data }) => channel.send(data)).subscribe({ error: () => undefined });
  t.is(await status, 0);
});

check(
  'ref and unref decide whether servers and channels keep the process alive',
  async (t, rig) => {
    const { line, status } = rig.start('references');
    t.deepEqual([await line(), await status], ['done', 0]);
  },
);

checkInFullMatrix('a flush or an end that is given up leaves nothing in memory', async (t, rig) => {
  t.is(await rig.start('abandonedWaits').line(), '0 of 5');
});

const FAKE_TIMERS = fileURLToPath(new URL('fake-timers.js', import.meta.url));

for (const runner of quickOrFull(['vitest'], ['node:test', 'vitest'])) {
  const links = quickOrFull({ before: 'tcp' }, { before: 'tcp', after: 'shm' });
  for (const [when, link] of Object.entries(links)) {
    test(`messages move under the timers of ${runner}, faked ${when} the import`, async (t) => {
      const args = [FAKE_TIMERS, runner, when];
      const env = { ...process.env, UDAPL_LINKS: link };
      const { stdout } = await promisify(execFile)(process.execPath, args, { env });
      t.is(stdout, 'done\n');
    });
  }
}

/** Returns the result of `action`, and the adapters that it opened before its first `await`. */
function withOpenedAdapters(action) {
  const adapters = [];
  const note = ({ resource }) => resource.kind === 'interface-adapter' && adapters.push(resource);
  subscribe('udapl:open', note);
  try {
    return [action(), adapters];
  } finally {
    unsubscribe('udapl:open', note);
  }
}

test.serial('adapterOptions choose an adapter, which closes with its last user', async (t) => {
  const choice = { adapter: 'soft', adapterOptions: { links: ['tcp'] } };
  const [listening, [adapter]] = withOpenedAdapters(() => listen(choice));
  const server = await listening;
  t.deepEqual(server.local, { address: server.address, port: server.port });
  const [connecting, others] = withOpenedAdapters(() => connect({ ...choice, port: server.port }));
  const pair = await Promise.all([connecting, firstValueFrom(server.channels$)]);
  t.deepEqual([pair[0].link, pair[0].remote, others], ['tcp', server.local, []]);
  server.close();
  t.true(adapter.isOpen);
  await Promise.all([pair[0].close(), pair[1].closed]);
  t.false(adapter.isOpen);
});

test.serial('a lost device fails its server, and the next opens it anew', async (t) => {
  const [listening, [adapter]] = withOpenedAdapters(() => listen({ adapter: 'soft' }));
  const server = await listening;
  const client = await connect({ adapter: 'soft', port: server.port });
  const accepted = await firstValueFrom(server.channels$);
  // This keeps the lost adapter open.
  const allocation = client.allocate(8);
  const loop = server[Symbol.asyncIterator]().next();
  injectFault(adapter, 'device-removed');
  await t.throwsAsync(loop, { message: /soft has gone/ });
  await t.throwsAsync(firstValueFrom(server.channels$), { message: /soft has gone/ });
  t.deepEqual([await client.closed, await accepted.closed], ['broken', 'broken']);
  (await listen({ adapter: 'soft' })).close();
  allocation.close();
  t.false(adapter.isOpen);
});

check('adapterOptions are refused for an open adapter, with a DatError', async (t, rig) => {
  const error = await failureOf(rig.listen({ adapterOptions: {} }));
  t.is(DatError, dat.DatError);
  t.true(error instanceof DatError);
  t.regex(error.message, /adapterOptions/);
});

check('a stalled handshake makes way early for a client that waits', async (t, rig) => {
  const server = await rig.listen({ backlog: 1, handshakeTimeout: 20_000 });
  const stalled = rig.bareEndpoint();
  await stalled.connect({
    port: server.port,
    privateData: encodeGreeting(checkSettings({}), rig.adapter),
  });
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
  for (const payload of [1, new ArrayBuffer(1), [1], undefined]) {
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

test('the channel loads within 64 descriptors', async (t) => {
  const program = "console.log(typeof (await import('udapl/channel')).listen)";
  const node = [process.execPath, '--input-type=module', '-e', program];
  const { stdout } = await promisify(execFile)('sh', [
    '-c',
    'ulimit -n 64 && exec "$@"',
    'sh',
    ...node,
  ]);
  t.is(stdout, 'function\n');
});
