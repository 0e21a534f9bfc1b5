import assert from 'node:assert/strict';
import { EventEmitter } from 'node:events';
import { setImmediate as turn } from 'node:timers/promises';
import { of } from 'rxjs';
import { DatError } from 'udapl/rpc';
import { failureOf, pattern, range, until } from '../../../helpers.js';
import { ABORTED, BAD, collect, echo, heldCalls, settle, TIMED_OUT } from './rig.js';

const inputsOf = (calls) => calls.map(({ input }) => input);

export default {
  async 'calls start in order, and each gets its own result whenever that is ready'(rig) {
    const started = [];
    const { client } = await rig.open({
      async square(number) {
        started.push(number);
        for (let i = 0; i < number % 3; i++) await turn();
        return number * number;
      },
    });
    const numbers = range(rig.isEmulated ? 300 : 5000);
    assert.deepEqual(
      await Promise.all(numbers.map((number) => client.call('square', number))),
      numbers.map((number) => number * number),
    );
    assert.deepEqual(started, numbers);
  },

  async 'a handler sees one peer object for each connection'(rig) {
    const peers = [];
    const { server, client } = await rig.open({ note: (_, { peer }) => void peers.push(peer) });
    for (const caller of [client, client, await rig.client(server)]) await caller.call('note');
    assert.equal(peers[0], peers[1]);
    assert.deepEqual(Object.keys(peers[0]), ['address', 'port']);
    assert.notEqual(peers[0].port, peers[2].port);
  },

  async 'a thrown error keeps its name, message, code and built-in class'(rig) {
    class QuotaError extends Error {
      name = 'QuotaError';
      code = 'E_QUOTA';
      secret = 'hidden';
    }
    const cases = [
      [new QuotaError('full'), Error, { name: 'QuotaError', message: 'full', code: 'E_QUOTA' }],
      [Object.assign(new TypeError('t'), { code: 7 }), TypeError, { message: 't', code: 7 }],
      [new RangeError('r'), RangeError, { name: 'RangeError', message: 'r' }],
      [new DatError('DAT_QUEUE_FULL', 'q'), DatError, { message: 'q', code: 'DAT_QUEUE_FULL' }],
      [new Error('€'.repeat(9000)), Error, { message: '€'.repeat(3500) }],
      ['text', Error, { message: 'text' }],
      [undefined, Error, { message: 'undefined' }],
    ];
    const throwing = (index) => {
      throw cases[index][0];
    };
    const { client } = await rig.open({ throwing, rejecting: async (index) => throwing(index) });
    for (const method of ['throwing', 'rejecting']) {
      for (const [index, [, type, fields]] of cases.entries()) {
        const error = await failureOf(client.call(method, index));
        assert.equal(error.constructor, type);
        for (const [name, value] of Object.entries(fields)) assert.equal(error[name], value);
        assert.equal(error.secret, undefined);
        assert.doesNotMatch(error.stack, /calls\.js/);
      }
    }
  },

  async 'a stack is sent only with sendStacks'(rig) {
    const fail = (message) => Promise.reject(new Error(message));
    const { client } = await rig.open({ fail }, { sendStacks: true });
    await assert.rejects(client.call('fail', 'why'), { stack: /^Error: why\n.*calls\.js/ });
    const { message, stack } = await failureOf(client.call('fail', '€'.repeat(5000)));
    assert.deepEqual([message.length, stack.length], [3500, 4000]);
  },

  async "only a service's own methods can be called"(rig) {
    class Base extends EventEmitter {
      inherited() {}
    }
    class Service extends Base {
      #count = 0;
      data = 1;
      field = () => 'field';
      next() {
        return this.#bump();
      }
      #bump() {
        return ++this.#count;
      }
      get getter() {
        return assert.fail('The getter was run');
      }
    }
    const instance = new Service();
    const plain = Object.assign(Object.create({ inherited: echo }), { field: () => 'field' });
    const hidden = ['inherited', 'emit', 'constructor', 'toString', '__proto__', 'data', 'getter'];
    for (const service of [instance, plain]) {
      const client = await rig.client(await rig.serve(service));
      service.late = echo;
      for (const name of [...hidden, 'late', '#bump', '', 5]) {
        await assert.rejects(client.call(name), BAD, String(name));
      }
      await assert.rejects(client.stream('emit').next(), { ...BAD, message: /no method/ });
      assert.equal(await client.call('field'), 'field');
      if (service === instance) assert.equal(await client.call('next'), 1);
    }
  },

  async 'bad services and options are refused, and leave nothing open'(rig) {
    const longNames = Object.fromEntries(range(200).map((i) => [`${'m'.repeat(100)}${i}`, echo]));
    for (const service of [undefined, null, echo, {}, new Map(), longNames]) {
      await assert.rejects(rig.serve(service), BAD);
    }
    for (const options of [
      ...[{ concurrency: 0 }, { concurrency: 32_769 }, { maxStreams: 32_769 }, { buffer: 0 }],
      ...[{ overflow: 'block' }, { sendStacks: 1 }, { maxMessageSize: 2 ** 31 + 1 }, { prot: 1 }],
    ]) {
      await assert.rejects(rig.serve({ echo }, options), BAD, JSON.stringify(options));
    }
    let runs = 0;
    const { server, client } = await rig.open({ run: () => runs++ });
    for (const options of [{ timeout: -1 }, { maxMessageSize: 0 }, { port: -1 }, { prot: 1 }]) {
      await assert.rejects(rig.client(server, options), BAD, JSON.stringify(options));
    }
    for (const options of [null, { timeout: -1 }, { signal: 1 }, { overflow: 1 }, { window: 1 }]) {
      await assert.rejects(client.call('run', 0, options), BAD, JSON.stringify(options));
    }
    for (const window of [0, 1.5, 65_536]) {
      await assert.rejects(client.stream('run', 0, { window }).next(), BAD);
    }
    await assert.rejects(server.close({ timeout: -1 }), BAD);
    assert.deepEqual(await collect(client.stream('run', 0, { window: 65_535 })), [0]);
  },

  async 'no more handlers run at once than concurrency, which streams do not count against'(rig) {
    const { calls, hold } = heldCalls();
    const { server, client } = await rig.open({ hold, pair: () => of(1, 2) }, { concurrency: 2 });
    const clients = [client, await rig.client(server)];
    const results = range(8).map((i) => clients[i >> 2].call('hold', i));
    for (const i of range(8)) {
      await until(() => calls.length >= Math.min(i + 2, 8));
      for (const each of clients) assert.deepEqual(await collect(each.stream('pair')), [1, 2]);
      assert.equal(calls.length, Math.min(i + 2, 8));
      calls[i].resolve(-calls[i].input);
    }
    assert.deepEqual(
      await Promise.all(results),
      range(8).map((i) => -i),
    );
  },

  async "a timeout, an abort and a close each reach the handler's signal"(rig) {
    const { calls, hold } = heldCalls();
    const { client } = await rig.open({ hold });
    const reasonOf = async (index) => {
      await until(() => calls[index]?.signal.aborted);
      return calls[index].signal.reason.code;
    };
    await assert.rejects(client.call('hold', 0, { timeout: 5 }), TIMED_OUT);
    assert.equal(await reasonOf(0), 'DAT_TIMEOUT_EXPIRED');

    const controller = new AbortController();
    const { signal } = controller;
    assert.equal(await client.call('echo', 1, { signal, timeout: 600_000 }), 1);
    const [aborted, closed] = [client.call('hold', 1, { signal }), client.call('hold', 2)];
    await until(() => calls.length === 3);
    controller.abort('enough');
    await assert.rejects(aborted, { ...ABORTED, cause: 'enough' });
    assert.equal(await reasonOf(1), 'DAT_ABORT');
    await assert.rejects(client.call('hold', 3, { signal }), ABORTED);

    // A late answer goes to nobody.
    calls[0].resolve('late');
    calls[1].reject(new Error('late'));
    assert.deepEqual(await Promise.all(range(4).map((i) => client.call('echo', i))), range(4));
    assert.equal(calls[2].signal.aborted, false);
    await Promise.all([assert.rejects(closed, ABORTED), client.close()]);
    assert.match(await reasonOf(2), /^DAT_CONNECTION_EVENT_/);
    await assert.rejects(client.call('echo'), ABORTED);
    assert.deepEqual(inputsOf(calls), [0, 1, 2]);
  },

  async 'a call that is cancelled while it is queued, on either side, never runs'(rig) {
    const { calls, hold } = heldCalls();
    const { server, client } = await rig.open({ hold }, { concurrency: 1 });
    const other = await rig.client(server);
    const blocker = client.call('hold', 'blocker');
    await until(() => calls.length === 1);
    // The first client has used its one call, so its next waits there. The other's waits at the server.
    for (const caller of [client, other]) {
      await assert.rejects(caller.call('hold', 'timed out', { timeout: 5 }), TIMED_OUT);
      await collect(caller.stream('echo'));
      for (const input of ['aborted', pattern(20_000)]) {
        const controller = new AbortController();
        const call = caller.call('hold', input, { signal: controller.signal });
        await collect(caller.stream('echo'));
        controller.abort();
        await assert.rejects(call, ABORTED);
        await collect(caller.stream('echo'));
      }
    }
    calls[0].resolve();
    await Promise.all([blocker, settle(client), settle(other)]);
    assert.deepEqual(inputsOf(calls), ['blocker']);
  },

  async 'a handler that ignores its signal keeps its place until it settles'(rig) {
    const { calls, hold } = heldCalls();
    const { server, client } = await rig.open({ hold }, { concurrency: 1 });
    const leaver = await rig.client(server);
    void leaver.call('hold', 'first');
    await until(() => calls.length === 1);
    await leaver.close();
    await until(() => calls[0].signal.aborted);
    const next = client.call('hold', 'second');
    await collect(client.stream('echo'));
    assert.equal(calls.length, 1);
    calls[0].resolve();
    await until(() => calls.length === 2);
    calls[1].resolve('done');
    assert.equal(await next, 'done');
  },
};
