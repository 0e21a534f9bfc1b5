import assert from 'node:assert/strict';
import { config, firstValueFrom, lastValueFrom, type Observable, take, toArray } from 'rxjs';
import type { CompletionEvent, DatEvent, EventDispatcher } from '../../../dat/index.js';
import type { Case } from '../case.js';
import {
  assertPattern,
  INVALID_STATE,
  numbered,
  postSlots,
  slot,
  summarize,
  until,
} from '../checks.js';
import { receiving, sending } from '../passive-scripts.js';
import type { Side } from '../side.js';

const all = async (events$: Observable<DatEvent>): Promise<string[]> =>
  summarize(await lastValueFrom(events$.pipe(toArray())));

/** A dispatcher on which `count` receives have completed. */
async function backlog(side: Side, count: number): Promise<EventDispatcher<CompletionEvent>> {
  const { ep, evd } = side.posting();
  postSlots(ep, side.zeros(8 * count));
  await side.establish(ep);
  await side.barrier();
  await until(side.ia, () => evd.length === count);
  return evd;
}

export const streams: Case[] = [
  {
    name: 'events queue until someone subscribes, then go to all, never inside the call',
    async client(side) {
      const evd = await backlog(side, 4);
      const subscribers = [all(evd.events$.pipe(take(4))), all(evd.events$.pipe(take(4)))];
      assert.equal(evd.length, 4);
      assert.throws(() => evd.dequeue(), INVALID_STATE);
      const expected = numbered('receive success', 4);
      assert.deepEqual(await Promise.all(subscribers), [expected, expected]);
    },
    server: sending(4),
  },
  {
    name: 'taking one event leaves the rest queued',
    async client(side) {
      const evd = await backlog(side, 3);
      assert.equal((await firstValueFrom(evd.events$)).cookie, 0);
      assert.equal(evd.dequeue()?.cookie, 1);
      assert.equal((await firstValueFrom(evd.events$)).cookie, 2);
    },
    server: sending(3),
  },
  {
    name: 'a flush is a value, and the stream completes when the dispatcher closes',
    async client(side) {
      const { ep, evd } = side.posting();
      postSlots(ep, side.zeros(24));
      const seen = all(evd.events$);
      ep.close();
      evd.close();
      assert.deepEqual(await seen, numbered('receive flushed', 3));
    },
  },
  {
    name: 'a handler can post again into the slot that it was just given',
    async client(side) {
      const { ep, evd } = side.posting({ maxRequests: 1 });
      await side.establish(ep);
      const memory = side.filled(8 * 50, 1);
      let sent = 0;
      ep.postSend(slot(memory, 0));
      await evd.events$.pipe(take(50)).forEach(() => {
        if (++sent < 50) ep.postSend(slot(memory, sent));
      });
    },
    server: receiving(50),
  },
  {
    name: "a handler's exception is reported, and costs no other event",
    async client(side) {
      const evd = await backlog(side, 3);
      const fault = new Error('A fault in a handler');
      const seen: unknown[] = [];
      const { onUnhandledError } = config;
      const reported = new Promise((resolve) => (config.onUnhandledError = resolve));
      try {
        evd.events$.pipe(take(3)).subscribe(({ cookie }) => {
          if (seen.push(cookie) === 1) throw fault;
        });
        assert.equal(await reported, fault);
      } finally {
        config.onUnhandledError = onUnhandledError;
      }
      assert.deepEqual(seen, [0, 1, 2]);
    },
    server: sending(3),
  },
  {
    name: 'a handler can close the whole adapter, and still gets every outcome',
    async client(side) {
      const { ep, evd } = side.posting();
      postSlots(ep, side.zeros(24));
      await side.establish(ep);
      const seen = all(evd.events$);
      evd.events$.subscribe(() => side.ia.close());
      await side.barrier();
      assert.deepEqual(await seen, ['receive success 0', ...numbered('receive flushed', 2, 1)]);
    },
    async server(side) {
      const ep = await side.establish();
      await side.barrier();
      await Promise.allSettled([ep.send(side.zeros(8))]);
      assert.equal(await ep.closed, 'disconnected');
    },
  },
  {
    name: 'dequeue and drain make progress with no turn of the event loop',
    async client(side) {
      const { ep, evd } = side.posting();
      const loop = side.endpoint();
      const point = side.own(side.ia.listen());
      const connected = ep.connect({ host: point.address, port: point.port });
      await (await firstValueFrom(point.requests$)).accept(loop);
      await connected;
      const source = side.filled(1 << 20, 1, { access: ['remote-read'] });
      const sink = side.zeros(1 << 20);
      // If the event loop is starved no timer fires, so these loops check the clock themselves.
      const deadline = Date.now() + 30_000;
      const pulls = [() => evd.dequeue() !== undefined, () => evd.drain(() => undefined) === 1];
      for (const pull of pulls) {
        sink.bytes.fill(0);
        ep.postRead(sink, source.remote());
        while (!pull()) assert.ok(Date.now() < deadline, 'The read never completed');
        assertPattern(sink.bytes, 1);
      }
    },
  },
];
