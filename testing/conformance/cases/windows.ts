import assert from 'node:assert/strict';
import type * as dat from '../../../dat/index.js';
import { RemoteSegment } from '../../../dat/index.js';
import type { Capability, Case } from '../case.js';
import {
  assertBytes,
  assertPattern,
  assertZeros,
  expectEnd,
  expectEvents,
  expectAccessError,
  INVALID_STATE,
  pattern,
  range,
  READ_WRITE,
  settleWrites,
} from '../checks.js';
import type { Side } from '../side.js';

const SIZE = 8192;
const OFFSET = 1000;
const LENGTH = 500;

interface Bound {
  readonly ep: dat.Endpoint;
  readonly rmr: dat.RemoteMemoryRegion;
  readonly memory: dat.LocalMemoryRegion;
  readonly segment: dat.Segment;
  readonly remote: RemoteSegment;
}

/**
 * The kinds of memory window: each one's adapter attribute, and its wording in the names of cases.
 */
const KINDS = { windows: 'for a zone', endpointWindows: 'for an endpoint' } as const;
type Kind = keyof typeof KINDS;

/** Connects, and binds a window over part of a region that peers cannot otherwise reach. */
async function bind(side: Side, kind: Kind, ep = side.endpoint()): Promise<Bound> {
  await side.establish(ep);
  const rmr = side.own(side.pz.createRemoteRegion(kind === 'windows' ? {} : { endpoint: ep }));
  const memory = side.filled(SIZE, 1);
  const segment = memory.segment(OFFSET, LENGTH);
  return { ep, rmr, memory, segment, remote: await rmr.bind(ep, segment, READ_WRITE) };
}

async function expectWindow(side: Side, ep: dat.Endpoint, remote: RemoteSegment): Promise<void> {
  const { segment } = await ep.read(side.zeros(LENGTH), remote);
  assertBytes(segment.bytes, pattern(SIZE, 1).subarray(OFFSET, OFFSET + LENGTH));
}

/** Checks that the key works, and then that a write to the segment that `spoil` returns fails. */
function accessErrorCase(
  kind: Kind,
  what: string,
  spoil: (bound: Bound) => Promise<RemoteSegment> | RemoteSegment,
  ...needs: Capability[]
): Case {
  return {
    name: `${KINDS[kind]}, ${what} is refused, and changes no byte`,
    needs: [kind, ...needs],
    async client(side) {
      const ep = await side.establish();
      await expectWindow(side, ep, await side.oobReceiveRemote());
      await side.barrier();
      await expectAccessError(ep, ep.write(side.zeros(LENGTH), await side.oobReceiveRemote()));
    },
    async server(side) {
      const bound = await bind(side, kind);
      side.oobSendRemote(bound.remote);
      await side.barrier();
      side.oobSendRemote(await spoil(bound));
      await expectEnd(bound.ep);
      assertPattern(bound.memory.bytes, 1);
    },
  };
}

const shifted = ({ address, length, key }: RemoteSegment, by: bigint): RemoteSegment =>
  RemoteSegment.from({ address: address + by, length, key });

const casesOf = (kind: Kind): Case[] => [
  {
    name: `${KINDS[kind]}, a bind opens its segment, and holds the region open`,
    needs: [kind],
    async client(side) {
      const ep = await side.establish();
      const remote = await side.oobReceiveRemote();
      assert.equal(remote.length, LENGTH);
      await expectWindow(side, ep, remote);
      await ep.write(side.filled(LENGTH, 2), remote);
      await settleWrites(ep, side.zeros(1).segment(), remote);
      await side.barrier();
    },
    async server(side) {
      const { ep, rmr, memory, remote } = await bind(side, kind);
      assert.equal(rmr.binding?.remote.key, remote.key);
      side.oobSendRemote(remote);
      await side.barrier();
      const expected = pattern(SIZE, 1);
      expected.set(pattern(LENGTH, 2), OFFSET);
      assertBytes(memory.bytes, expected);
      assert.throws(() => memory.close(), INVALID_STATE);
      await rmr.unbind(ep);
      assert.equal(rmr.binding, undefined);
      memory.close();
    },
  },
  {
    name: `${KINDS[kind]}, binds complete in order, and the new key can be sent at once`,
    needs: [kind],
    async client(side) {
      const ep = side.endpoint();
      const received = ep.receive(side.zeros(16));
      await side.establish(ep);
      await expectWindow(side, ep, RemoteSegment.decode((await received).segment.bytes));
    },
    async server(side) {
      const { ep, evd } = side.posting();
      const { rmr, segment, remote } = await bind(side, kind, ep);
      const message = side.zeros(16);
      const elsewhere = rmr.postBind(ep, side.zeros(8), { cookie: 0 });
      rmr.postUnbind(ep, { cookie: 1 });
      const last = rmr.postBind(ep, segment, { cookie: 2 });
      message.bytes.set(last.encode());
      ep.postSend(message);
      assert.equal(new Set([remote.key, elsewhere.key, last.key]).size, 3);
      await expectEvents(evd, [...range(3).map((n) => `bind success ${n}`), 'send success']);
      assert.equal(ep.counters().binds, 4);
    },
  },
  accessErrorCase(kind, 'the key from before a rebind', async ({ ep, rmr, segment, remote }) => {
    await rmr.bind(ep, segment, READ_WRITE);
    return remote;
  }),
  accessErrorCase(kind, 'the key after an unbind', async ({ ep, rmr, remote }) => {
    await rmr.unbind(ep);
    return remote;
  }),
  accessErrorCase(kind, 'the key after a close', ({ rmr, remote }) => {
    rmr.close();
    return remote;
  }),
  accessErrorCase(kind, 'a write without the right', ({ ep, rmr, segment }) =>
    rmr.bind(ep, segment, { access: ['remote-read'] }),
  ),
  accessErrorCase(
    kind,
    'a byte past the end',
    ({ remote }) => shifted(remote, 1n),
    'enforcesWindowBounds',
  ),
  accessErrorCase(
    kind,
    'a byte too early',
    ({ remote }) => shifted(remote, -1n),
    'enforcesWindowBounds',
  ),
];

export const windows: Case[] = [
  ...casesOf('windows'),
  ...casesOf('endpointWindows'),
  {
    name: 'for a zone, the key serves other endpoints, and dies on close after its binder has gone',
    needs: ['windows'],
    async client(side) {
      await side.establish();
      const ep = await side.establish();
      const remote = await side.oobReceiveRemote();
      await expectWindow(side, ep, remote);
      await side.barrier();
      await side.barrier();
      await expectAccessError(ep, ep.write(side.zeros(LENGTH), remote));
    },
    async server(side) {
      const { ep: binder, rmr, memory, remote } = await bind(side, 'windows');
      const other = await side.establish();
      binder.close();
      side.oobSendRemote(remote);
      await side.barrier();
      rmr.close();
      await side.barrier();
      await expectEnd(other);
      assertPattern(memory.bytes, 1);
    },
  },
  {
    name: 'for an endpoint, the key serves no other',
    needs: ['endpointWindows'],
    async client(side) {
      await side.establish();
      const ep = await side.establish();
      const sink = side.zeros(LENGTH);
      await expectAccessError(ep, ep.read(sink, await side.oobReceiveRemote()));
      assertZeros(sink.bytes);
    },
    async server(side) {
      const { remote } = await bind(side, 'endpointWindows');
      const other = await side.establish();
      side.oobSendRemote(remote);
      await expectEnd(other);
    },
  },
  {
    name: 'a send can invalidate a key, after which the window can be bound again',
    needs: ['endpointWindows'],
    async client(side) {
      const ep = await side.establish();
      let remote = await side.oobReceiveRemote();
      await ep.send(side.filled(8, 2), { invalidate: remote });
      remote = await side.oobReceiveRemote();
      await expectWindow(side, ep, remote);
      await ep.send(side.filled(8, 2), { invalidate: remote });
      await side.barrier();
      await expectAccessError(ep, ep.write(side.zeros(LENGTH), remote));
    },
    async server(side) {
      const { ep, rmr, memory, segment, remote: first } = await bind(side, 'endpointWindows');
      const expectInvalidation = async (remote: RemoteSegment): Promise<void> => {
        const received = ep.receive(side.zeros(8));
        side.oobSendRemote(remote);
        const { invalidatedKey, immediate, segment: message } = await received;
        assert.deepEqual([invalidatedKey, immediate], [remote.key, undefined]);
        assertPattern(message.bytes, 2);
        assert.equal(rmr.binding, undefined);
      };
      await expectInvalidation(first);
      await expectInvalidation(await rmr.bind(ep, segment, READ_WRITE));
      await side.barrier();
      await expectEnd(ep);
      assertPattern(memory.bytes, 1);
    },
  },
  {
    name: "a send cannot invalidate a region's own key",
    needs: ['endpointWindows'],
    async client(side) {
      const ep = await side.establish();
      const other = await side.establish();
      const remote = await side.oobReceiveRemote();
      await Promise.allSettled([ep.send([], { invalidate: remote })]);
      await expectEnd(ep);
      assertPattern((await other.read(side.zeros(SIZE), remote)).segment.bytes, 1);
    },
    async server(side) {
      const ep = await side.establish();
      await side.establish();
      const received = ep.receive([]);
      side.oobSendRemote(side.filled(SIZE, 1, READ_WRITE).remote());
      await assert.rejects(received);
      assert.equal(await ep.closed, 'broken');
    },
  },
  {
    name: 'a bind on an ended connection is flushed, and leaves nothing bound',
    needs: ['windows'],
    async client(side) {
      const ep = await side.establish();
      await ep.closed;
      const rmr = side.own(side.pz.createRemoteRegion());
      const memory = side.zeros(8);
      await assert.rejects(rmr.bind(ep, memory), { status: 'flushed' });
      assert.equal(rmr.binding, undefined);
      memory.close();
    },
    server: async (side) => (await side.establish()).disconnect(),
  },
];
