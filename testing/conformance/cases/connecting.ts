import assert from 'node:assert/strict';
import { firstValueFrom } from 'rxjs';
import { type Case, onBothSides } from '../case.js';
import {
  assertBytes,
  assertPattern,
  assertZeros,
  block,
  expectEnd,
  expectEvents,
  expectQuiet,
  failureOf,
  FLUSHED,
  INVALID_PARAMETER,
  INVALID_STATE,
  numbered,
  pattern,
  postSlots,
  QUIET_MS,
  recordStates,
  sendSlots,
  slot,
  TIMED_OUT,
} from '../checks.js';
import type { Side, Target } from '../side.js';

type Call = 'connect' | 'accept' | 'reject';

/** Private data to try: none, a few bytes that end in a zero, and the most that `call` allows. */
function samples({ ia }: Side, call: Call): Uint8Array[] {
  const most = ia.attributes.maxPrivateData[call];
  return [new Uint8Array(0), Uint8Array.of(1, 2, 3, call.length, 0), pattern(most, call.length)];
}

function assertPrivateData(side: Side, call: Call, index: number, actual: Uint8Array): void {
  const { padsPrivateData, maxPrivateData } = side.ia.attributes;
  const sent = samples(side, call)[index];
  assert.equal(actual.length, padsPrivateData ? maxPrivateData[call] : sent.length);
  assertBytes(actual.subarray(0, sent.length), sent);
  assertZeros(actual.subarray(sent.length));
}

function tooMuch({ ia }: Side, call: Call): [{ privateData: Uint8Array }, object] {
  const most = ia.attributes.maxPrivateData[call];
  const refusal = { ...INVALID_PARAMETER, message: new RegExp(`at most ${most}\\b`) };
  return [{ privateData: new Uint8Array(most + 1) }, refusal];
}

export const connecting: Case[] = [
  {
    name: 'each end goes through its states, and reports each event once',
    ...onBothSides(async (side) => {
      const connection = side.dispatcher({ streams: ['connection'] });
      const ep = side.endpoint({ connection });
      const states = recordStates(ep);
      await side.establish(ep);
      await side.barrier();
      if (side.role === 'client') assert.equal(await ep.disconnect(), 'disconnected');
      const [up, down] = await expectEvents(connection, ['established', 'disconnected']);
      assert.ok(up.endpoint === ep && down.endpoint === ep);
      assert.equal(await ep.closed, 'disconnected');
      assert.equal(ep.error, undefined);
      await expectQuiet(connection);
      const middle = {
        client: ['active-connection-pending', 'connected', 'disconnect-pending'],
        server: ['completion-pending', 'connected'],
      }[side.role];
      assert.deepEqual(states, ['unconnected', ...middle, 'disconnected']);
    }),
  },
  {
    name: 'the ends agree on their addresses and their link',
    ...onBothSides(async (side) => {
      const { local, remote, link } = await side.establish();
      assert.ok(local !== undefined && remote !== undefined && link !== undefined);
      side.oobSend({ local: remote, remote: local, link });
      assert.deepEqual(await side.oobReceive(), { local, remote, link });
    }),
  },
  {
    name: 'with no host it connects to this one',
    async client(side) {
      const { port } = await side.oobReceive<Target>();
      await side.endpoint().connect({ port });
    },
    server: async (side) => (await side.request()).accept(side.endpoint()),
  },
  {
    name: 'calls that a state does not allow are refused',
    async client(side) {
      const { ep } = side.posting();
      const memory = side.zeros(8);
      assert.throws(() => ep.postSend(memory), INVALID_STATE);
      await assert.rejects(ep.disconnect(), INVALID_STATE);
      const target = await side.oobReceive<Target>();
      const attempt = ep.connect(target);
      await assert.rejects(ep.send(memory), INVALID_STATE);
      await assert.rejects(ep.connect(target), INVALID_STATE);
      await side.barrier();
      await attempt;
      await assert.rejects(ep.connect(target), INVALID_STATE);
      assert.throws(() => ep.reset(), INVALID_STATE);
      await side.barrier();
      const ended = ep.disconnect();
      assert.throws(() => ep.postSend(memory), INVALID_STATE);
      await ended;
      await assert.rejects(ep.connect(target), INVALID_STATE);
      assert.equal(await ep.disconnect(), 'disconnected');
    },
    async server(side) {
      const request = await side.request();
      await side.barrier();
      await request.accept(side.endpoint());
      await side.barrier();
    },
  },
  {
    name: 'private data of no, five and the most bytes goes with a connect and an accept',
    async client(side) {
      for (const [index, privateData] of samples(side, 'connect').entries()) {
        const event = await side.connect(side.endpoint(), { privateData });
        assertPrivateData(side, 'accept', index, event.privateData);
      }
    },
    async server(side) {
      for (const [index, privateData] of samples(side, 'accept').entries()) {
        const request = await side.request();
        assertPrivateData(side, 'connect', index, request.privateData);
        const event = await request.accept(side.endpoint(), { privateData });
        assert.equal(event.privateData.length, 0);
      }
    },
  },
  {
    name: 'a reject carries private data, and flushes the receives',
    async client(side) {
      for (const index of samples(side, 'reject').keys()) {
        const evd = side.dispatcher();
        const ep = side.endpoint({ receives: evd, connection: evd });
        postSlots(ep, side.zeros(16));
        const error = await failureOf(side.connect(ep));
        assert.equal(error.code, 'DAT_CONNECTION_EVENT_PEER_REJECTED');
        assert.ok(error.privateData !== undefined);
        assertPrivateData(side, 'reject', index, error.privateData);
        await expectEvents(evd, [...numbered('receive flushed', 2), 'peer-rejected']);
        assert.equal(ep.state, 'disconnected');
      }
    },
    async server(side) {
      for (const privateData of samples(side, 'reject')) {
        (await side.request()).reject({ privateData });
      }
    },
  },
  {
    name: 'one byte too much private data is refused, naming the limit, and nothing is lost',
    async client(side) {
      const ep = side.endpoint();
      const target = await side.oobReceive<Target>();
      const [options, refusal] = tooMuch(side, 'connect');
      await assert.rejects(ep.connect({ ...target, ...options }), refusal);
      await ep.connect(target);
    },
    async server(side) {
      const ep = side.endpoint();
      const request = await side.request();
      const [forReject, rejectRefusal] = tooMuch(side, 'reject');
      assert.throws(() => request.reject(forReject), rejectRefusal);
      const [forAccept, acceptRefusal] = tooMuch(side, 'accept');
      await assert.rejects(request.accept(ep, forAccept), acceptRefusal);
      await request.accept(ep);
    },
  },
  {
    name: 'with nobody listening it is refused, but not by a peer',
    async client(side) {
      const point = side.ia.listen();
      point.close();
      const connection = side.dispatcher();
      const ep = side.endpoint({ connection });
      await assert.rejects(ep.connect({ host: point.address, port: point.port }), {
        code: 'DAT_CONNECTION_EVENT_NON_PEER_REJECTED',
        reason: 'non-peer-rejected',
      });
      await expectEvents(connection, ['non-peer-rejected']);
      await expectQuiet(connection);
    },
  },
  {
    name: 'silence ends in a timeout, and a late accept does not leave the server connected',
    async client(side) {
      const connection = side.dispatcher();
      const ep = side.endpoint({ connection });
      const attempt = side.connect(ep, { timeout: 200 });
      await assert.rejects(attempt, { ...TIMED_OUT, reason: 'timed-out' });
      await side.barrier();
      await side.barrier();
      await expectEvents(connection, ['timed-out']);
      await expectQuiet(connection);
    },
    async server(side) {
      const requests = side.dispatcher({ streams: ['connection-request'] });
      const point = side.listen({ requests });
      await side.barrier();
      point.close();
      // On a slow machine the client may have given up before its request had left.
      const request = requests.dequeue()?.request;
      if (request !== undefined) {
        const ep = side.endpoint();
        await Promise.allSettled([request.accept(ep)]);
        assert.match(await ep.closed, /^(accept-error|disconnected|broken)$/);
      }
      await side.barrier();
    },
  },
  {
    name: 'an attempt can be aborted, disconnected or closed',
    async client(side) {
      for (const way of ['abort', 'disconnect', 'close'] as const) {
        const connection = side.dispatcher();
        const ep = side.endpoint({ connection });
        const received = ep.receive(side.zeros(8));
        const control = new AbortController();
        const attempt = ep.connect({
          ...(await side.oobReceive<Target>()),
          signal: control.signal,
        });
        await side.barrier();
        if (way === 'abort') control.abort();
        else if (way === 'close') ep.close();
        else await ep.disconnect();
        const code = way === 'abort' ? 'DAT_ABORT' : 'DAT_CONNECTION_EVENT_DISCONNECTED';
        await assert.rejects(attempt, { code });
        await assert.rejects(received, FLUSHED);
        await expectEvents(connection, ['disconnected']);
        await side.barrier();
      }
    },
    async server(side) {
      for (let round = 0; round < 3; round++) {
        const request = await side.request();
        await side.barrier();
        await side.barrier();
        request.reject();
      }
    },
  },
  {
    name: 'messages sent at the instant of connection come after established',
    async client(side) {
      const memory = side.filled(32, 1);
      const { endpoint } = await side.connect(side.endpoint());
      await sendSlots(endpoint, memory);
    },
    async server(side) {
      const evd = side.dispatcher();
      const ep = side.endpoint({ receives: evd, connection: evd });
      const memory = side.zeros(32);
      postSlots(ep, memory);
      void (await side.request()).accept(ep);
      // Blocks, so that one poll finds both the messages and the end of the handshake.
      block(QUIET_MS);
      await expectEvents(evd, ['established', ...numbered('receive success', 4)]);
      assertPattern(memory.bytes, 1);
    },
  },
  {
    name: 'a message that fails at the instant of connection breaks it only after established',
    async client(side) {
      const { endpoint: ep } = await side.connect(side.endpoint());
      const memory = side.filled(9, 1);
      await Promise.allSettled([ep.send(slot(memory, 0)), ep.send(memory)]);
      await expectEnd(ep);
    },
    async server(side) {
      const evd = side.dispatcher();
      const ep = side.endpoint({ receives: evd, connection: evd });
      postSlots(ep, side.zeros(24));
      void (await side.request()).accept(ep);
      block(QUIET_MS);
      const receives = ['receive success 0', 'receive local-length 1', 'receive flushed 2'];
      await expectEvents(evd, ['established', ...receives, 'broken']);
    },
  },
  {
    name: 'the server may send first',
    async client(side) {
      const ep = side.endpoint();
      const received = ep.receive(side.zeros(100));
      await side.establish(ep);
      assertPattern((await received).segment.bytes, 2);
    },
    server: async (side) => (await side.establish()).send(side.filled(100, 2)),
  },
  {
    name: 'many requests at once are each answered, and reach the right peer',
    async client(side) {
      const target = await side.oobReceive<Target>();
      const endpoints = Array.from({ length: 8 }, () => side.endpoint());
      const receives = endpoints.map((ep) => ep.receive(side.zeros(64)));
      const connected = Promise.all(
        endpoints.map((ep, id) => ep.connect({ ...target, privateData: Uint8Array.of(id) })),
      );
      // The server sends first, which must not race with an iWARP client's handshake.
      const [, ...received] = await Promise.all([
        connected.then(() => side.barrier()),
        ...receives,
      ]);
      received.forEach(({ segment }, id) => assertPattern(segment.bytes, id));
    },
    async server(side) {
      const point = side.listen();
      const accepted = [];
      for (let count = 0; count < 8; count++) {
        const request = await firstValueFrom(point.requests$);
        const { endpoint } = await request.accept(side.endpoint());
        accepted.push({ endpoint, id: request.privateData[0] });
      }
      await side.barrier();
      for (const { endpoint, id } of accepted) await endpoint.send(side.filled(64, id));
    },
  },
];
