import assert from 'node:assert/strict';
import type { Endpoint } from '../../../dat/index.js';
import { type Case, onBothSides } from '../case.js';
import {
  assertPattern,
  expectEnd,
  expectEvents,
  expectQuiet,
  FLUSHED,
  numbered,
  postSlots,
  range,
  slot,
  summarize,
  take,
} from '../checks.js';
import type { Role, Side } from '../side.js';

const CHUNK = 32 * 1024;
const CHUNKS = 16;

/**
 * A case in which the roles in `who` call `end`. Both sides have receives posted, and each must see
 * them flushed, and then one `'disconnected'` event.
 */
function ending(name: string, who: Role[], end: (ep: Endpoint, side: Side) => unknown): Case {
  return {
    name: `${name} flushes each receive once, in order, and gives each end one event`,
    ...onBothSides(async (side) => {
      const evd = side.dispatcher();
      const ep = side.endpoint({ receives: evd, connection: evd });
      postSlots(ep, side.zeros(40));
      await side.establish(ep);
      await side.barrier();
      if (who.includes(side.role)) await end(ep, side);
      await expectEvents(evd, ['established', ...numbered('receive flushed', 5), 'disconnected']);
      await expectQuiet(evd);
      assert.equal(ep.error, undefined);
      assert.equal(side.ia.asyncDispatcher.length, 0);
    }),
  };
}

export const disconnecting: Case[] = [
  ending('by the client', ['client'], (ep) => ep.disconnect()),
  ending('by the server', ['server'], (ep) => ep.disconnect()),
  ending('by both at once', ['client', 'server'], (ep) => ep.disconnect()),
  ending('abruptly', ['client'], (ep) => ep.disconnect({ abrupt: true })),
  ending('abruptly by both', ['client', 'server'], (ep) => ep.disconnect({ abrupt: true })),
  ending('by closing the endpoint', ['server'], (ep) => ep.close()),
  {
    name: 'a graceful disconnect delivers all that was posted first',
    async client(side) {
      const evd = side.dispatcher();
      const ep = await side.establish(side.endpoint({ requests: evd, connection: evd }));
      const memory = side.filled(CHUNKS * CHUNK, 1);
      for (const cookie of range(CHUNKS)) ep.postSend(slot(memory, cookie, CHUNK), { cookie });
      assert.equal(await ep.disconnect(), 'disconnected');
      await expectEvents(evd, ['established', ...numbered('send success', CHUNKS), 'disconnected']);
    },
    async server(side) {
      const evd = side.dispatcher();
      const ep = side.endpoint({ receives: evd, connection: evd });
      const memory = side.zeros(CHUNKS * CHUNK);
      for (const cookie of range(CHUNKS)) ep.postReceive(slot(memory, cookie, CHUNK), { cookie });
      ep.postReceive(side.zeros(8));
      await side.establish(ep);
      const received = numbered('receive success', CHUNKS);
      await expectEvents(evd, ['established', ...received, 'receive flushed', 'disconnected']);
      assertPattern(memory.bytes, 1);
    },
  },
  {
    name: 'after an abrupt disconnect under traffic no success follows a flush',
    async client(side) {
      const { ep, evd } = side.posting();
      await side.establish(ep);
      const memory = side.filled(CHUNKS * CHUNK, 1);
      for (const cookie of range(CHUNKS)) ep.postSend(slot(memory, cookie, CHUNK), { cookie });
      const first = await evd.wait();
      await ep.disconnect({ abrupt: true });
      assertFlushedTail('send', summarize([first, ...(await take(evd, CHUNKS - 1))]));
      await expectQuiet(evd);
    },
    async server(side) {
      const { ep, evd } = side.posting();
      const memory = side.zeros(CHUNKS * CHUNK);
      for (const cookie of range(CHUNKS)) ep.postReceive(slot(memory, cookie, CHUNK), { cookie });
      await side.establish(ep);
      await expectEnd(ep);
      const arrived = assertFlushedTail('receive', summarize(await take(evd, CHUNKS)));
      assertPattern(memory.bytes.subarray(0, arrived * CHUNK), 1);
      await expectQuiet(evd);
    },
  },
  {
    name: 'sends that the peer never takes are flushed in order, when the disconnect times out',
    needs: ['sendWaitsForReceive'],
    async client(side) {
      const { ep, evd } = side.posting();
      await side.establish(ep);
      const memory = side.zeros(8);
      for (const cookie of range(4)) ep.postSend(memory, { cookie, suppress: cookie % 2 === 0 });
      await assert.rejects(ep.disconnect({ timeout: 50 }), { code: 'DAT_TIMEOUT_EXPIRED' });
      await expectEvents(evd, numbered('send flushed', 4));
      await expectQuiet(evd);
    },
    server: async (side) => expectEnd(await side.establish()),
  },
  {
    name: 'work posted afterwards is flushed at once',
    ...onBothSides(async (side) => {
      const { ep, evd } = side.posting();
      await side.establish(ep);
      await side.barrier();
      await ep.disconnect();
      const memory = side.zeros(8);
      ep.postSend(memory);
      ep.postReceive(memory);
      await expectEvents(evd, ['send flushed', 'receive flushed']);
      await assert.rejects(ep.send(memory), FLUSHED);
      await assert.rejects(ep.receive(memory), FLUSHED);
    }),
  },
  {
    name: 'an endpoint can be closed from its own connection event',
    async client(side) {
      const connection = side.dispatcher({ streams: ['connection'] });
      const ep = side.endpoint({ connection });
      const seen: string[] = [];
      const done = new Promise<void>((resolve) => {
        connection.events$.subscribe(({ type, endpoint }) => {
          seen.push(type);
          endpoint.close();
          if (type !== 'established') resolve();
        });
      });
      await side.establish(ep);
      await done;
      assert.deepEqual(seen, ['established', 'disconnected']);
    },
    async server(side) {
      const ep = side.endpoint();
      await Promise.allSettled([side.establish(ep)]);
      assert.match(await ep.closed, /^(disconnected|accept-error)$/);
    },
  },
  {
    name: 'closing the adapter ends its connections, waits and streams',
    async client(side) {
      const { ep, evd } = side.posting();
      const received = ep.receive(side.zeros(8));
      await side.establish(ep);
      await side.barrier();
      const waited = side.dispatcher().wait();
      const streamed = evd.events$.forEach(() => assert.fail('Nothing was posted'));
      side.ia.close();
      await assert.rejects(received, FLUSHED);
      await assert.rejects(waited, { code: 'DAT_ABORT' });
      await streamed;
    },
    async server(side) {
      const ep = await side.establish();
      await side.barrier();
      assert.equal(await ep.closed, 'disconnected');
    },
  },
  {
    name: 'a peer that is killed gives one last event, after a flush of all the work',
    serverDies: true,
    async client(side) {
      const evd = side.dispatcher();
      const ep = side.endpoint({ receives: evd, connection: evd });
      postSlots(ep, side.zeros(24));
      await side.establish(ep);
      const remote = await side.oobReceiveRemote();
      const memory = side.filled(CHUNK, 1);
      await ep.write(memory, remote);
      side.oobSend('die');
      await assert.rejects(
        async () => {
          for (;;) await ep.write(memory, remote);
        },
        { status: /^(flushed|transport|remote-access)$/ },
      );
      await expectEnd(ep);
      await expectEvents(evd, ['established', ...numbered('receive flushed', 3), await ep.closed]);
      await expectQuiet(evd);
    },
    async server(side) {
      await side.establish();
      side.oobSendRemote(side.zeros(CHUNK, { access: ['remote-write'] }).remote());
      await side.oobReceive();
      process.kill(process.pid, 'SIGKILL');
    },
  },
];

/** Asserts that all successes come before all flushes. Returns how many succeeded. */
function assertFlushedTail(operation: string, summaries: string[]): number {
  const count = summaries.filter((summary) => summary.includes('success')).length;
  assert.deepEqual(summaries, [
    ...numbered(`${operation} success`, count),
    ...numbered(`${operation} flushed`, summaries.length - count, count),
  ]);
  return count;
}
