import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { lastValueFrom, take, toArray } from 'rxjs';
import type { EventDispatcher, NotificationObject } from '../../../dat/index.js';
import type { Case } from '../case.js';
import {
  INVALID_STATE,
  isPending,
  numbered,
  postSlots,
  range,
  summarize,
  takeAll,
  TIMED_OUT,
  until,
} from '../checks.js';
import { sending } from '../passive-scripts.js';
import type { Side } from '../side.js';

/** A connection whose receives complete on one of several dispatchers of a notification object. */
async function watched(side: Side): Promise<{ cno: NotificationObject; evd: EventDispatcher }> {
  const cno = side.own(side.ia.createNotificationObject());
  const [, evd] = range(3).map(() => side.dispatcher({ notificationObject: cno }));
  const ep = side.endpoint({ receives: evd });
  postSlots(ep, side.zeros(32));
  await side.establish(ep);
  return { cno, evd };
}

/** Node cannot poll a descriptor, so this reads the eventfd's counter from /proc. */
function isReadable(descriptor: number): boolean {
  const count = /eventfd-count:\s*(\w+)/.exec(
    readFileSync(`/proc/self/fdinfo/${descriptor}`, 'utf8'),
  );
  assert.ok(count !== null);
  return count[1] !== '0';
}

export const notification: Case[] = [
  {
    name: 'a wait gives the dispatcher that has events, and leaves them there',
    async client(side) {
      const { cno, evd } = await watched(side);
      await assert.rejects(cno.wait({ timeout: 1 }), TIMED_OUT);
      const waited = cno.wait();
      await side.barrier();
      assert.ok((await waited) === evd && cno.lastTriggered === evd && cno.poll() === evd);
      assert.deepEqual(summarize(takeAll(evd)), ['receive success 0']);
      assert.equal(cno.poll(), undefined);
    },
    server: sending(1),
  },
  {
    name: 'the stream gives the events themselves',
    async client(side) {
      const { cno, evd } = await watched(side);
      const events = lastValueFrom(cno.events$.pipe(take(4), toArray()));
      assert.throws(() => evd.dequeue(), INVALID_STATE);
      await side.barrier();
      assert.deepEqual(summarize(await events), numbered('receive success', 4));
    },
    server: sending(4),
  },
  {
    name: 'an agent is called again for each run of arrivals',
    async client(side) {
      const { cno } = await watched(side);
      const seen: string[] = [];
      cno.agent = (evd) => seen.push(...summarize(takeAll(evd)));
      for (const count of [1, 3]) {
        await side.barrier();
        await until(side.ia, () => seen.length === count);
      }
      assert.deepEqual(seen, numbered('receive success', 3));
    },
    server: sending(1, 2),
  },
  {
    name: 'the descriptor is readable from an arrival until a poll finds nothing',
    async client(side) {
      const { cno, evd } = await watched(side);
      const { descriptor } = cno;
      assert.ok(!isReadable(descriptor));
      await side.barrier();
      await until(side.ia, () => isReadable(descriptor));
      assert.ok(cno.poll() === evd && evd.dequeue() !== undefined);
      assert.equal(cno.poll(), undefined);
      assert.ok(!isReadable(descriptor));
    },
    server: sending(1),
  },
  {
    name: 'a disabled dispatcher queues in silence until it is enabled',
    async client(side) {
      const { cno, evd } = await watched(side);
      evd.enabled = false;
      const waited = cno.wait();
      await side.barrier();
      await until(side.ia, () => evd.length === 1);
      assert.ok(await isPending(waited));
      evd.enabled = true;
      assert.ok((await waited) === evd);
    },
    server: sending(1),
  },
  {
    name: "a dispatcher's own waiter comes first",
    async client(side) {
      const { cno, evd } = await watched(side);
      const own = evd.wait();
      await side.barrier();
      await own;
      assert.deepEqual([cno.lastTriggered, cno.poll()], [undefined, undefined]);
    },
    server: sending(1),
  },
  {
    name: 'a dispatcher can be moved, with its events, and detached',
    async client(side) {
      const { cno, evd } = await watched(side);
      const other = side.own(side.ia.createNotificationObject());
      await side.barrier();
      await cno.wait();
      evd.notificationObject = other;
      assert.ok(cno.poll() === undefined && other.poll() === evd);
      assert.throws(() => other.close(), INVALID_STATE);
      evd.notificationObject = undefined;
      assert.equal(other.poll(), undefined);
      other.close();
      assert.equal(evd.length, 1);
    },
    server: sending(1),
  },
  {
    name: 'a busy dispatcher does not starve the others',
    async client(side) {
      const cno = side.own(side.ia.createNotificationObject());
      const evds = range(3).map(() => side.dispatcher({ notificationObject: cno }));
      for (const [index, count] of [100, 4, 4].entries()) {
        range(count).forEach(() => evds[index].post(index));
      }
      const turns = [];
      while (turns.length < 6) turns.push(...summarize([await (await cno.wait()).wait()]));
      turns.push(...summarize(await lastValueFrom(cno.events$.pipe(take(6), toArray()))));
      assert.deepEqual(
        turns,
        range(4).flatMap(() => numbered('software', 3)),
      );
    },
  },
  {
    name: 'a wait ends when the last dispatcher closes',
    async client(side) {
      const cno = side.own(side.ia.createNotificationObject());
      const evd = side.dispatcher({ notificationObject: cno });
      const waited = cno.wait();
      evd.close();
      await assert.rejects(waited, { code: 'DAT_ABORT' });
    },
  },
];
