import assert from 'node:assert/strict';
import { setImmediate as nextImmediate, setTimeout as sleep } from 'node:timers/promises';
import { from, lastValueFrom, mergeMap, toArray } from 'rxjs';
import type { CompletionEvent } from '../../../dat/index.js';
import type { Case } from '../case.js';
import {
  assertPattern,
  assertZeros,
  expectEvents,
  expectQuiet,
  failureOf,
  FLUSHED,
  INVALID_STATE,
  QUIET_MS,
  range,
  slot,
  TIMED_OUT,
} from '../checks.js';
import { offering, receiving, sending } from '../passive-scripts.js';

const FLOOD = 2000;
const LARGE = 2 << 20;
const PAGE = 4096;

export const promises: Case[] = [
  {
    name: 'calls beyond the depth wait their turn, in call order',
    async client(side) {
      const ep = await side.establish(side.endpoint({ maxRequests: 3 }));
      const memory = side.filled(8 * 100, 1);
      const order: unknown[] = [];
      const sends = range(100).map(async (cookie) => {
        order.push((await ep.send(slot(memory, cookie), { cookie })).cookie);
      });
      await Promise.all(sends);
      assert.deepEqual(order, range(100));
    },
    server: receiving(100),
  },
  {
    name: 'a slow receiver holds back a flood of sends',
    needs: ['sendWaitsForReceive'],
    async client(side) {
      const ep = await side.establish(side.endpoint({ maxRequests: 16 }));
      const memory = side.filled(8 * FLOOD, 1);
      const flood = from(range(FLOOD)).pipe(mergeMap((index) => ep.send(slot(memory, index))));
      const sent = lastValueFrom(flood.pipe(toArray()));
      await sleep(QUIET_MS);
      assert.deepEqual([ep.status().requests, ep.requestsAvailable], [FLOOD, 0]);
      await side.barrier();
      assert.equal((await sent).length, FLOOD);
    },
    async server(side) {
      const ep = await side.establish();
      const memory = side.zeros(8 * FLOOD);
      await side.barrier();
      await Promise.all(range(FLOOD).map((index) => ep.receive(slot(memory, index))));
      assertPattern(memory.bytes, 1);
    },
  },
  {
    name: 'a promise call mixes with posts, and leaves no event',
    async client(side) {
      const { ep, evd } = side.posting();
      await side.establish(ep);
      const memory = side.filled(24, 1);
      ep.postSend(slot(memory, 0), { cookie: 0 });
      const sent = ep.send(slot(memory, 1));
      ep.postSend(slot(memory, 2), { cookie: 2 });
      await sent;
      await expectEvents(evd, ['send success 0', 'send success 2']);
      await expectQuiet(evd);
    },
    server: receiving(3),
  },
  {
    name: 'a receive that times out keeps its memory, and its message is not lost',
    async client(side) {
      const ep = await side.establish();
      const memory = side.zeros(8);
      const error = await failureOf(ep.receive(memory, { timeout: 1 }));
      assert.equal(error.code, 'DAT_TIMEOUT_EXPIRED');
      assert.throws(() => memory.close(), INVALID_STATE);
      await side.barrier();
      assert.equal(((await error.completion) as CompletionEvent).length, 8);
      assertPattern(memory.bytes, 1);
      memory.close();
    },
    server: sending(1),
  },
  {
    name: 'a read that is aborted keeps its memory until it has really ended',
    async client(side) {
      const ep = await side.establish();
      const memory = side.zeros(LARGE);
      const control = new AbortController();
      const remote = await side.oobReceiveRemote();
      ep.cork();
      const read = ep.read(memory, remote, { signal: control.signal });
      control.abort('enough');
      assert.throws(() => memory.close(), INVALID_STATE);
      ep.uncork();
      const error = await failureOf(read);
      assert.deepEqual([error.code, error.cause], ['DAT_ABORT', 'enough']);
      await error.completion;
      assertPattern(memory.bytes, 1);
      memory.close();
    },
    server: offering(LARGE),
  },
  {
    name: 'reads that are aborted or lose their subscriber keep their memory from other uses',
    async client(side) {
      const { ep, evd } = side.posting();
      await side.establish(ep);
      const control = new AbortController();
      const aborted = side.zeros(PAGE);
      const posted = side.zeros(PAGE);
      const remote = await side.oobReceiveRemote();
      const subscription = evd.events$.subscribe();
      ep.cork();
      ep.postRead(posted, remote);
      subscription.unsubscribe();
      // The wait is aborted at once, since a timeout could come too late: a provider may start a
      // corked request in the engine's next turn.
      const read = ep.read(aborted, remote, { signal: control.signal });
      control.abort();
      for (const memory of [aborted, posted]) assert.throws(() => memory.close(), INVALID_STATE);
      const successors = range(4).map(() => side.zeros(PAGE));
      ep.uncork();
      const { completion } = await failureOf(read);
      await completion;
      await expectEvents(evd, ['read success']);
      for (const { bytes } of [aborted, posted]) assertPattern(bytes, 1);
      for (const { bytes } of successors) assertZeros(bytes);
    },
    server: offering(PAGE),
  },
  {
    name: 'a timeout cancels a call that is still waiting its turn',
    async client(side) {
      const ep = await side.establish(side.endpoint({ maxReceives: 1 }));
      const memory = side.zeros(16);
      const cancelled = side.zeros(8);
      const first = ep.receive(slot(memory, 0));
      const late = ep.receive(cancelled, { timeout: 1 });
      const second = ep.receive(slot(memory, 1));
      await assert.rejects(late, TIMED_OUT);
      assert.equal((await failureOf(late)).completion, undefined);
      await side.barrier();
      await first;
      await nextImmediate();
      await side.barrier();
      await second;
      assertPattern(memory.bytes, 1);
      assertZeros(cancelled.bytes);
    },
    server: sending(1, 1),
  },
  {
    name: 'a disconnect rejects posted and waiting calls in order, and none goes unhandled',
    async client(side) {
      const ep = await side.establish(side.endpoint({ maxReceives: 2 }));
      const memory = side.zeros(8);
      const unhandled: unknown[] = [];
      const note = (reason: unknown): number => unhandled.push(reason);
      const order: number[] = [];
      const ignored = [ep.receive(memory)];
      for (const index of range(3)) ep.receive(memory).catch(() => order.push(index));
      ignored.push(ep.receive(memory));
      process.on('unhandledRejection', note);
      try {
        await side.barrier();
        await ep.closed;
        await sleep(1);
      } finally {
        process.off('unhandledRejection', note);
      }
      assert.deepEqual([unhandled, order], [[], range(3)]);
      for (const call of ignored) {
        await assert.rejects(call, { ...FLUSHED, reason: 'disconnected' });
      }
    },
    async server(side) {
      const ep = await side.establish();
      await side.barrier();
      await ep.disconnect();
    },
  },
];
