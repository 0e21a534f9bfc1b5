import assert from 'node:assert/strict';
import { lastValueFrom, retry, take, toArray } from 'rxjs';
import { pattern, until } from '../../../helpers.js';
import {
  ABORTED,
  assertBytes,
  collect,
  counter,
  drain,
  echo,
  heldCalls,
  LOST,
  MiB,
  settle,
  TIMED_OUT,
  watched,
} from './rig.js';

const REJECTED = { code: 'DAT_CONNECTION_EVENT_PEER_REJECTED' };
const NO_LISTENER = { code: 'DAT_CONNECTION_EVENT_NON_PEER_REJECTED' };

export default {
  async 'connect fails if its first attempt does'(rig) {
    const { server, client } = await rig.open({}, { token: 'secret' }, { token: 'secret' });
    assert.deepEqual([client.isConnected, await client.call('echo', 1)], [true, 1]);
    await assert.rejects(rig.client(server, { token: 'guess' }), REJECTED);
    await assert.rejects(rig.client(server, { signal: AbortSignal.abort() }), ABORTED);
    await client[Symbol.asyncDispose]();
    await server[Symbol.asyncDispose]();
    assert.deepEqual([client.isConnected, server.isOpen], [false, false]);
    await assert.rejects(rig.client(server), NO_LISTENER);
  },

  async 'a client reconnects, repeats nothing that it had sent, and sends what had waited'(rig) {
    const { calls, hold } = heldCalls();
    const { items$, subscribers } = watched();
    const methods = { hold, watch: () => items$ };
    const { server, client } = await rig.open(methods, { concurrency: 1 });
    const sent = client.call('hold', 'sent');
    const unsent = client.call('echo', 'unsent');
    const stream = drain(client.stream('watch'));
    const resumed = lastValueFrom(client.stream$('watch').pipe(retry(1), take(2), toArray()));
    await until(() => subscribers.length === 2);
    for (const subscriber of subscribers) subscriber.next('before');
    await collect(client.stream('echo'));

    await server.close({ timeout: 0 });
    await assert.rejects(sent, LOST);
    const { items, error } = await stream;
    assert.deepEqual(items, ['before']);
    assert.match(error.code, LOST.code);
    assert.equal(client.isConnected, false);
    await assert.rejects(client.call('hold', 'expired', { timeout: 1 }), TIMED_OUT);
    const later = client.call('echo', 'later');

    // The new server numbers its methods differently.
    await rig.serve({ ...methods, echo }, { port: server.port });
    assert.deepEqual([await unsent, await later, client.isConnected], ['unsent', 'later', true]);
    await until(() => subscribers.length === 3);
    subscribers[2].next('after');
    assert.deepEqual(await resumed, ['before', 'after']);
    assert.equal(calls.length, 1);
  },

  async "calls fail once they have had no connection for connect's timeout"(rig) {
    const pool = await rig.pool([], { timeout: 10 });
    const UNREACHABLE = { code: 'DAT_CONNECTION_EVENT_UNREACHABLE' };
    await assert.rejects(pool.call('echo'), UNREACHABLE);
    await assert.rejects(pool.stream('echo').next(), UNREACHABLE);
    await assert.rejects(pool.map('echo', [1]).next(), UNREACHABLE);
    if (rig.isEmulated) return;

    const { server, client } = await rig.open({}, {}, { timeout: 1000 });
    await server.close();
    await until(() => !client.isConnected);
    await assert.rejects(client.call('echo'), UNREACHABLE);
    // Delays of at least 10, 20, 40 ms and so on leave room for no more.
    const { failedAttempts } = rig.adapter.counters();
    assert.ok(failedAttempts >= 1 && failedAttempts <= 10, `${failedAttempts} attempts`);
    await rig.serve({ echo }, { port: server.port });
    await until(() => client.isConnected);
    assert.equal(await client.call('echo', 'back'), 'back');
  },

  async 'a closing server takes no more, and lets open calls and streams finish'(rig) {
    const { calls, hold } = heldCalls();
    const source = counter(10);
    const { server, client } = await rig.open({ hold, count: () => source }, { concurrency: 1 });
    const other = await rig.client(server);
    const running = client.call('hold');
    const stream = client.stream('count', 0, { window: 1 });
    await stream.next();
    const queued = other.call('echo', 'queued');
    await collect(other.stream('echo'));

    let isClosed = false;
    const closed = server.close({ timeout: Infinity }).then(() => (isClosed = true));
    await assert.rejects(client.stream('hold').next(), { ...LOST, message: /closing/ });
    await assert.rejects(rig.client(server), NO_LISTENER);
    assert.deepEqual([isClosed, calls.length, calls[0].signal.aborted], [false, 1, false]);
    calls[0].resolve(pattern(MiB));
    assertBytes(await running, pattern(MiB));
    assert.deepEqual([await queued, isClosed], ['queued', false]);
    assert.deepEqual(await collect(stream), [1, 2, 3, 4, 5, 6, 7, 8, 9]);
    await closed;
  },

  async "what is left at a close's timeout is aborted"(rig) {
    const { calls, hold } = heldCalls();
    const source = counter();
    const { server, client } = await rig.open({ hold, count: () => source });
    const call = client.call('hold');
    const stream = client.stream('count');
    await stream.next();
    await settle(client);
    const closed = server.close({ timeout: Infinity });
    await until(() => !client.isConnected);
    await Promise.all([closed, server.close({ timeout: 10 })]);
    assert.equal(calls[0].signal.reason.code, 'DAT_ABORT');
    const cutShort = { code: 'DAT_CONNECTION_EVENT_DISCONNECTED', message: /closed/ };
    await assert.rejects(call, cutShort);
    await assert.rejects(collect(stream), cutShort);
    assert.equal(source.hasEnded, true);
  },

  async 'a handler may close its own server, and its caller gets the result'(rig) {
    const { server, client } = await rig.open({ stop: () => (void server.close(), 'stopping') });
    assert.equal(await client.call('stop'), 'stopping');
    await server.close();
  },
};
