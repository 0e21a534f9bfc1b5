/** RPC: calls, errors, streams that end or are cancelled, and the memory of both sides. */
import assert from 'node:assert/strict';
import { Observable } from 'rxjs';
import * as rpc from 'udapl/rpc';
import {
  bytesOf,
  checkBytes,
  MAX_SIZE,
  oneOf,
  payload,
  span,
  upTo,
  writableBytes,
} from '../bytes.js';
import { ignoreLoss, STALL_MS } from '../faults.js';

const SIZE = 1 << 17;
const READ_WRITE = { access: ['read', 'write'] };

export async function serve({ adapter }) {
  /** For each client, resolves when its last endless stream has been torn down. */
  const teardowns = new WeakMap();
  const service = {
    echo: (value) => value,
    fail(message) {
      throw Object.assign(new RangeError(message), { code: 'SOAK' });
    },
    async *mirror(items) {
      yield* items;
    },
    async *repeat(spans, { peer }) {
      let tearDown;
      teardowns.set(peer, new Promise((resolve) => (tearDown = resolve)));
      try {
        for (;;) yield* spans.map(bytesOf);
      } finally {
        tearDown();
      }
    },
    awaitTeardown: (_, { peer }) => teardowns.get(peer),
    /** Lends memory until the caller cancels, or dies. */
    lend: (size) =>
      new Observable((subscriber) => {
        const region = oneOf(true, false) ? server.allocate(size) : undefined;
        const handle = rpc.expose(region?.bytes ?? writableBytes(adapter, size), READ_WRITE);
        subscriber.next(handle);
        return () => handle.revoke().then(() => region?.close());
      }),
    async copy({ source, sink }) {
      await sink.write(await source.read());
    },
  };
  const server = await rpc.serve(service, { adapter, handshakeTimeout: STALL_MS });
  return { address: { host: server.address, port: server.port }, close: () => server.close() };
}

const VISITS = {
  async calls({ client }, check) {
    const burst = Array.from({ length: upTo(16) }, () => payload(MAX_SIZE));
    await Promise.all(
      burst.map(async (data) => check((await client.call('echo', { data })).data, data)),
    );
  },

  async errors({ client }, check) {
    const message = payload(1000).toString('hex');
    const error = await client.call('fail', message).then(assert.fail, (thrown) => thrown);
    if (!(error instanceof RangeError && error.code === 'SOAK')) throw error;
    check(Buffer.from(error.message), Buffer.from(message));
  },

  async streams({ client }, check) {
    const items = Array.from({ length: upTo(16) }, () => payload(SIZE));
    async function* input() {
      yield* items;
    }
    let count = 0;
    for await (const item of client.stream('mirror', input())) check(item, items[count++]);
    assert.equal(count, items.length);
  },

  async 'cancelled streams'({ client }, check) {
    const spans = Array.from({ length: upTo(16) }, () => span(upTo(SIZE)));
    let count = 0;
    for await (const item of client.stream('repeat', spans, { window: upTo(16) })) {
      check(item, bytesOf(spans[count]));
      if (++count === spans.length) break;
    }
    await client.call('awaitTeardown');
  },

  async "server's memory"({ client }, check) {
    const expected = payload(MAX_SIZE);
    const offset = upTo(SIZE);
    for await (const remote of client.stream('lend', offset + expected.length)) {
      await remote.write(expected, { offset });
      return check(await remote.read({ offset }), expected);
    }
    assert.fail('No memory was lent');
  },

  async "client's memory"({ client, adapter }, check) {
    const expected = payload(MAX_SIZE);
    const actual = writableBytes(adapter, expected.length);
    const handles = { source: rpc.expose(expected), sink: rpc.expose(actual, READ_WRITE) };
    await client.call('copy', handles);
    check(actual, expected);
    await Promise.all(Object.values(handles).map((handle) => handle.revoke()));
  },
};

export const OPERATIONS = Object.keys(VISITS);

export async function visit(participant, { host, port }, checked, signal) {
  const { adapter } = participant;
  const client = await rpc.connect({ adapter, host, port, timeout: STALL_MS, signal });
  // Calls would otherwise wait for the client to reconnect to a peer that has gone.
  const close = () => client.close();
  signal.addEventListener('abort', close);
  try {
    if (signal.aborted) close();
    await participant.repeat(4, async () => {
      const all = Object.entries(VISITS).map(([operation, run]) =>
        run({ client, adapter }, (...pair) => checked(operation, checkBytes(...pair))),
      );
      // Every failure is looked at, since the loss of the connection could hide a worse one.
      await Promise.all(all.map((each) => each.catch(ignoreLoss)));
      await Promise.all(all);
    });
    // Close with a call in flight.
    client.call('echo', payload(MAX_SIZE)).catch(ignoreLoss);
  } finally {
    signal.removeEventListener('abort', close);
    await close();
  }
}
