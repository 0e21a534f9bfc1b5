import assert from 'node:assert/strict';
import { type LocalMemoryRegion, RemoteSegment } from '../../../dat/index.js';
import type { Case } from '../case.js';
import {
  assertPattern,
  assertZeros,
  expectEnd,
  expectEvents,
  expectQuiet,
  expectAccessError,
  INVALID_PARAMETER,
  READ_WRITE,
  summarize,
  takeAll,
} from '../checks.js';
import { offering } from '../passive-scripts.js';
import type { Side } from '../side.js';

const SIZE = 4096;
const LENGTH = 64;

type Offer = (side: Side, memory: LocalMemoryRegion, access: 'read' | 'write') => RemoteSegment;

const altered = (
  { address, length, key }: RemoteSegment,
  change: { address?: bigint; key?: number },
): RemoteSegment => RemoteSegment.from({ address, length, key, ...change });

/**
 * Registers the middle third of `memory` for the peer, so that a stray write on either side shows.
 */
function inner(side: Side, memory: LocalMemoryRegion): RemoteSegment {
  return side.own(side.pz.register(memory.bytes.subarray(SIZE, 2 * SIZE), READ_WRITE)).remote();
}

const BAD_OFFERS: Record<string, Offer> = {
  'with a wrong key'(side, memory) {
    const remote = inner(side, memory);
    return altered(remote, { key: (remote.key ^ 0x55aa55) >>> 0 });
  },
  'that ends one byte past the region'(side, memory) {
    const remote = inner(side, memory);
    return altered(remote, { address: remote.address + BigInt(SIZE - LENGTH + 1) });
  },
  'that starts one byte before the region'(side, memory) {
    const remote = inner(side, memory);
    return altered(remote, { address: remote.address - 1n });
  },
  'without the right'(side, memory, access) {
    const other = access === 'read' ? 'remote-write' : 'remote-read';
    return side.own(side.pz.register(memory, { access: [other] })).remote();
  },
  'in another zone'(side, memory) {
    const zone = side.own(side.ia.createProtectionZone());
    return side.own(zone.register(memory, READ_WRITE)).remote();
  },
  'to a region that was closed'(side, memory) {
    const region = side.pz.register(memory, READ_WRITE);
    const remote = region.remote();
    region.close();
    return remote;
  },
};

function refused(access: 'read' | 'write', how: string, offer: Offer): Case {
  return {
    name: `a ${access} ${how} is refused, and moves no byte`,
    async client(side) {
      const ep = await side.establish();
      const local = side.zeros(LENGTH);
      await expectAccessError(ep, ep[access](local, await side.oobReceiveRemote()));
      assertZeros(local.bytes);
    },
    async server(side) {
      const ep = await side.establish();
      const memory = side.filled(3 * SIZE, 1);
      side.oobSendRemote(offer(side, memory, access));
      await expectEnd(ep);
      assertPattern(memory.bytes, 1);
    },
  };
}

export const protection: Case[] = [
  ...Object.entries(BAD_OFFERS).flatMap(([how, offer]) => [
    refused('write', how, offer),
    refused('read', how, offer),
  ]),
  {
    name: 'a failure is reported even if suppressed, flushes what follows, and breaks once',
    needs: ['placesOnCompletion'],
    async client(side) {
      const evd = side.dispatcher();
      const ep = await side.establish(side.endpoint({ requests: evd, connection: evd }));
      const good = await side.oobReceiveRemote();
      const bad = await side.oobReceiveRemote();
      const source = side.filled(LENGTH, 1);
      ep.cork();
      ep.postWrite(source, good);
      ep.postWrite(source, bad, { suppress: true });
      ep.postWrite(source, good.slice(LENGTH), { suppress: true });
      ep.uncork();
      const writes = ['write success', 'write remote-access', 'write flushed'];
      await expectEvents(evd, ['established', ...writes, 'broken']);
      await expectQuiet(evd);
      assert.equal(ep.error?.code, 'DAT_CONNECTION_EVENT_BROKEN');
      const reported = takeAll(side.ia.asyncDispatcher);
      assert.deepEqual(summarize(reported), ['endpoint-broken']);
      assert.ok('endpoint' in reported[0] && reported[0].endpoint === ep);
      assert.deepEqual([ep.counters().failures, side.ia.counters().broken], [1, 1]);
    },
    async server(side) {
      const ep = await side.establish();
      const memory = side.zeros(2 * LENGTH, READ_WRITE);
      side.oobSendRemote(memory.remote());
      side.oobSendRemote(side.zeros(LENGTH, { access: ['remote-read'] }).remote());
      await expectEnd(ep);
      assertPattern(memory.bytes.subarray(0, LENGTH), 1);
      assertZeros(memory.bytes.subarray(LENGTH));
      const broken = (await ep.closed) === 'broken' ? ['endpoint-broken'] : [];
      assert.deepEqual(summarize(takeAll(side.ia.asyncDispatcher)), broken);
    },
  },
  {
    name: 'a broken connection leaves the others on its dispatcher working',
    async client(side) {
      const { ep: doomed, evd } = side.posting();
      await side.establish(doomed);
      const healthy = await side.establish(side.endpoint({ requests: evd }));
      const remote = await side.oobReceiveRemote();
      await expectAccessError(doomed, doomed.write(side.zeros(8), remote));
      const sink = side.zeros(LENGTH);
      healthy.postRead(sink, remote);
      await expectEvents(evd, ['read success']);
      assertPattern(sink.bytes, 1);
    },
    async server(side) {
      const doomed = await side.establish();
      await side.establish();
      side.oobSendRemote(side.filled(LENGTH, 1, { access: ['remote-read'] }).remote());
      await expectEnd(doomed);
    },
  },
  {
    name: 'bad local memory is refused when it is posted, and the connection lives on',
    async client(side) {
      const { ep, evd } = side.posting({ maxSegments: 2 });
      await side.establish(ep);
      const remote = await side.oobReceiveRemote();
      const memory = side.zeros(LENGTH);
      const foreign = side.own(side.own(side.ia.createProtectionZone()).allocate(8));
      const readOnly = side.zeros(8, { readOnly: true });
      const closed = side.zeros(8);
      const stale = closed.segment();
      closed.close();
      assert.throws(() => ep.postSend(foreign), { code: 'DAT_PROTECTION_VIOLATION' });
      assert.throws(() => ep.postReceive(readOnly), { code: 'DAT_PRIVILEGES_VIOLATION' });
      assert.throws(() => ep.postRead(readOnly, remote), { code: 'DAT_PRIVILEGES_VIOLATION' });
      assert.throws(() => ep.postSend(stale), { code: 'DAT_INVALID_HANDLE' });
      assert.throws(() => ep.postWrite(memory, remote.slice(1)), { code: 'DAT_LENGTH_ERROR' });
      assert.throws(() => ep.postSend([memory, memory, memory]), INVALID_PARAMETER);
      assert.throws(() => memory.segment(1, LENGTH), INVALID_PARAMETER);
      ep.postWrite(readOnly, remote.slice(8));
      ep.postRead(memory, remote);
      await expectEvents(evd, ['write success', 'read success']);
      assertPattern(memory.bytes.subarray(0, 8), 1);
      assertZeros(memory.bytes.subarray(8, 16));
    },
    server: offering(LENGTH),
  },
];
