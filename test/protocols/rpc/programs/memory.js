/** A server, or a client of it, for memory.test.js. The client runs the scenario that it is sent. */
import assert from 'node:assert/strict';
import { setImmediate as turn } from 'node:timers/promises';
import { finalize, firstValueFrom, lastValueFrom, of, Subject } from 'rxjs';
import { connect, expose, serve } from 'udapl/rpc';
import { range } from '../../../helpers.js';

const [link, port] = process.argv.slice(2);
const options = { adapter: 'soft', adapterOptions: { links: [link] } };
process.on('disconnect', () => process.exit());

/** Finalizers run, and buffers are freed, only after a collection. */
async function usage() {
  for (let i = 0; i < 3; i++) {
    globalThis.gc();
    await turn();
  }
  const { heapUsed, external } = process.memoryUsage();
  return heapUsed + external;
}

const itemOf = (index) => ({ index, bytes: new Uint8Array(1000) });
const hot$ = new Subject();
const counts = { pulled: 0, emitted: 0, open: 0 };

const service = {
  usage,
  counts: () => counts,
  async *endless() {
    for (counts.pulled = 0; ;) yield itemOf(counts.pulled++);
  },
  hot() {
    counts.emitted = 0;
    counts.open++;
    return hot$.pipe(finalize(() => counts.open--));
  },
  emit(items) {
    for (let i = 0; i < items; i++) hot$.next(itemOf(counts.emitted++));
  },
  echo: (input) => input,
  fail() {
    throw new Error('As asked');
  },
  hang: (_, { signal }) => new Promise((resolve) => signal.addEventListener('abort', resolve)),
  three: () => of(1, 2, 3),
  last: (items$) => lastValueFrom(items$),
  handle: () => expose(new Uint8Array(8).fill(7)),
  async read(memory) {
    const [first] = await memory.read();
    memory.release();
    return first;
  },
};

/** Returns by how many bytes each side grows during `work`, once `warmUp` has run. */
async function growth(client, warmUp, work) {
  const both = async () => [await usage(), await client.call('usage')];
  await warmUp();
  await both();
  const before = await both();
  await work();
  const after = await both();
  return { client: after[0] - before[0], server: after[1] - before[1] };
}

async function take(stream, items) {
  const indexes = [];
  while (indexes.length < items) indexes.push((await stream.next()).value.index);
  return indexes;
}

const codeOf = (promise) => promise.then(assert.fail, ({ code, message }) => code ?? message);

/** Each comes and goes, and returns whether its outcome was right. */
function operationsOf(client) {
  const { signal } = new AbortController();
  const large = new Uint8Array(20_000);
  return [
    async () => (await client.call('echo', 1)) === 1,
    async () => (await client.call('echo', 1, { signal, timeout: 1e9 })) === 1,
    async () => (await client.call('echo', large)).length === large.length,
    async () => (await codeOf(client.call('fail'))) === 'As asked',
    async () => (await codeOf(client.call('hang', 0, { timeout: 1 }))) === 'DAT_TIMEOUT_EXPIRED',
    async () => (await lastValueFrom(client.stream$('three', 0, { signal }))) === 3,
    async () => 'index' in (await firstValueFrom(client.stream$('endless', 0, { window: 1 }))),
    async () => (await client.call('last', of(1, 2))) === 2,
    async () => {
      const memory = await client.call('handle');
      const [first] = await memory.read({ signal });
      memory.release();
      return first === 7;
    },
    async () => {
      const handle = expose(Uint8Array.of(9));
      const first = await client.call('read', handle);
      await handle.revoke();
      return first === 9;
    },
  ];
}

const scenarios = {
  async iterable(client) {
    const stream = client.stream('endless');
    const pass = async () => {
      for (let i = 0; i < 2000; i++) await client.call('echo');
    };
    const grown = await growth(client, () => stream.next().then(pass), pass);
    const { pulled } = await client.call('counts');
    const indexes = await take(stream, 200);
    await stream.return();
    return { grown, pulled, indexes };
  },

  async hot(client, { overflow, items }) {
    const stream = client.stream('hot', undefined, { overflow });
    const first = stream.next();
    while ((await client.call('counts')).open === 0);
    const emit = async (total) => {
      for (let i = 0; i < total; i += 1000) await client.call('emit', 1000);
    };
    const grown = await growth(
      client,
      () => emit(5000),
      () => emit(items - 5000),
    );
    await first;
    const indexes = await take(stream, 63 + (overflow === 'error' ? 0 : 1024));
    const code = overflow === 'error' ? await codeOf(stream.next()) : undefined;
    await stream.return();
    return { grown, indexes, code, open: (await client.call('counts')).open };
  },

  async churn(client, { total }) {
    const operations = operationsOf(client);
    let right = 0;
    async function run(count) {
      let started = 0;
      const worker = async () => {
        while (started < count) if (await operations[started++ % operations.length]()) right++;
      };
      right = 0;
      await Promise.all(range(100).map(worker));
    }
    return {
      grown: await growth(
        client,
        () => run(20_000),
        () => run(total),
      ),
      right,
    };
  },
};

if (port === undefined) process.send((await serve(service, options)).port);
else {
  const client = await connect({ ...options, port: Number(port) });
  process.on('message', async ({ name, ...settings }) => {
    process.send(await scenarios[name](client, settings));
  });
  process.send('connected');
}
