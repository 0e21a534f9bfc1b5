/** Damaged conversations. FUZZ_RUNS sets how many, and FUZZ_SEED the seed of the first. */
import test from 'ava';
import { fuzzSettings } from '../../../fuzz-settings.js';
import { quickOrFull } from '../../../matrix.js';
import { acceptForeign, ALL_ACCESS, openZone, seeded, statusOf } from './fixtures.js';
import {
  ForeignPeer,
  Mpa,
  mpaFrame,
  Op,
  readRequest,
  Ready,
  status,
  tagged,
  untagged,
  words,
} from './foreign-peer.js';

const { numRuns, seed: firstSeed } = fuzzSettings(quickOrFull(200, 400));
const SLOT = 2048;
const GUARD = 0xa5;
const EDGES = [0, 1, -1, 8, SLOT, SLOT + 1, 0xffff, 1 << 20, 2 ** 31 - 1, 2 ** 31];

/** Frames that are right, but for offsets and lengths that may stray past the end of a slot. */
function conversation(next, remote, extended) {
  const data = () => Buffer.alloc(next(next(8) ? 700 : SLOT + 100), 1);
  const place = () => ({ key: remote.key, address: remote.address + BigInt(next(170) * 8) });
  const sink = { key: 1, address: 0 };
  const msn = [1, 1];
  const extent = (size) => untagged(Op.extent, words(size, size), { queue: 4 });
  const long = (header, bytes) => [
    extent(bytes.length),
    header.subarray(0, -4),
    bytes,
    Buffer.alloc((-bytes.length & 3) + 4),
  ];
  const standard = [
    () => [untagged(Op.send, data(), { msn: msn[0]++ })],
    (first = data()) => [
      untagged(Op.send, first, { msn: msn[0], last: false }),
      untagged(Op.send, data(), { msn: msn[0]++, offset: first.length }),
    ],
    () => [tagged(Op.write, place(), data(), { last: next(2) === 0 })],
    () => [readRequest({ ...place(), length: next(800) }, msn[1]++)],
    () => [tagged(Op.response, sink, Buffer.alloc(SLOT + (next(4) ? 0 : 1), 1))],
  ];
  const ours = [
    () => [status({ credit: 4, flags: next(2) * 2, subject: msn[0] })],
    () => [untagged(Op.immediate, words(1, 0), { msn: msn[0]++ })],
    () => long(tagged(Op.write, place()), data()),
    () => long(untagged(Op.send, undefined, { msn: msn[0]++ }), data()),
    ({ key, address } = place()) => [
      untagged(Op.atomic, words(0, 1, key, address, 1n, 0n, 0n, -1n), { queue: 1, msn: msn[1]++ }),
    ],
  ];
  const kinds = extended ? [...standard, ...ours] : standard;
  return Array.from({ length: 1 + next(12) }, () => kinds[next(kinds.length)]()).flat();
}

function damage(next, frames) {
  for (let count = next(3); count > 0; count--) {
    const index = next(frames.length);
    const frame = frames[index];
    const head = Math.min(frame.length, 72);
    if (head < 4) continue;
    const ways = [
      () => (frame[next(head)] ^= 1 << next(8)),
      () => frame.writeUInt32BE(EDGES[next(EDGES.length)] >>> 0, next(head >> 2) * 4),
      () => (frames[index] = frame.subarray(0, next(frame.length))),
      () => frames.splice(next(frames.length), 0, frame),
    ];
    ways[next(ways.length)]();
  }
  return Buffer.concat(frames);
}

test('no damaged stream crashes, hangs or writes outside what it was given', async (t) => {
  const zone = openZone(t);
  // Odd slots are for a window, a receive and a read; even ones are guards in the same region.
  const memory = zone.allocate(7 * SLOT, { access: ALL_ACCESS });
  const slot = (index) => memory.segment(index * SLOT, SLOT);
  const guard = Buffer.alloc(SLOT, GUARD);
  const outcomes = new Set();
  for (let seed = firstSeed; seed < firstSeed + numRuns; seed++) {
    t.timeout(60_000, `seed ${seed} hangs`);
    const next = seeded(seed);
    const extended = next(3) > 0;
    const flags = (extended ? Mpa.offer : 0) | (next(5) === 0 ? Mpa.crc : 0);
    const endpoint = zone.createEndpoint();
    const window = zone.createRemoteRegion({ endpoint });
    const { peer } = await acceptForeign({ teardown() {} }, endpoint, { flags });
    memory.bytes.fill(GUARD);
    const receive = () => statusOf(endpoint.receive([slot(3)]));
    const work = Array.from({ length: next(4) }, receive);
    peer.send(tagged(Op.write, { key: 1, address: 0 }));
    const remote = await window.bind(endpoint, slot(1), { access: ALL_ACCESS });
    work.push(statusOf(endpoint.read(slot(5), remote)));

    const stream = damage(next, conversation(next, remote, extended));
    await peer.trickle(stream, () => 1 + next(next(2) ? 30 : 4000));
    work.push(receive());
    peer.socket.end();
    outcomes.add(await endpoint.closed);
    for (const outcome of await Promise.all(work)) outcomes.add(outcome);
    await peer.closed;
    const stray = [0, 2, 4, 6].filter((index) => !guard.equals(slot(index).bytes));
    if (stray.length > 0) t.fail(`seed ${seed} wrote to guard ${stray}`);
    window.close();
    endpoint.close();
  }
  // Proof that the streams get far enough to matter.
  for (const outcome of ['success', 'local-length', 'bad-response', 'broken', 'disconnected']) {
    t.true(outcomes.has(outcome), outcome);
  }
});

/** Any flags and depths, private data up to and past its limit, and damage that favours the header. */
function damagedMpa(next, kind) {
  const frame = mpaFrame(kind, {
    revision: next(4) ? 2 : 1,
    flags: next(2) ? next(256) : 0,
    readsIn: next(2) ? next(0x4000) : 0,
    readsOut: next(2) ? next(0x4000) : 0,
    ready: Object.values(Ready).reduce((bits, bit) => bits + bit * next(2), 0),
    privateData: Buffer.alloc(next(4) ? next(8) : 500 + next(20), 1),
  });
  if (next(4) === 0) frame.writeUInt16BE([0, 3, 512, 513, 0xffff][next(5)], 18);
  return damage(next, [frame]);
}

/** Each has a peer send one MPA frame and close, and returns the outcome on our side. */
const HANDSHAKES = {
  async request(zone, endpoint, speak) {
    const point = zone.adapter.listen();
    let outcome = 'dropped';
    point.requests$.subscribe((request) => {
      outcome = request.accept(endpoint).then(() => 'established', reasonOf);
    });
    await speak(await ForeignPeer.connect({ teardown() {} }, point.port), 'Req');
    point.close();
    return outcome;
  },

  async reply(_zone, endpoint, speak) {
    const teardowns = [];
    const listener = await ForeignPeer.listen({ teardown: (step) => teardowns.push(step) });
    const outcome = endpoint.connect({ port: listener.port }).then(() => 'established', reasonOf);
    const peer = await listener.peer;
    await peer.takeMpa();
    await speak(peer, 'Rep');
    for (const step of teardowns) step();
    return outcome;
  },
};

const reasonOf = ({ reason }) => reason;

const HANDSHAKE_OUTCOMES = {
  request: ['accept-error', 'dropped', 'established'],
  reply: ['established', 'non-peer-rejected', 'peer-rejected'],
};

for (const [name, handshake] of Object.entries(HANDSHAKES)) {
  test(`no damaged MPA ${name} crashes or hangs`, async (t) => {
    const zone = openZone(t);
    const outcomes = new Set();
    for (let seed = firstSeed; seed < firstSeed + numRuns / 2; seed++) {
      t.timeout(60_000, `seed ${seed} hangs`);
      const next = seeded(seed);
      const endpoint = zone.createEndpoint();
      const outcome = await handshake(zone, endpoint, async (peer, kind) => {
        await peer.trickle(damagedMpa(next, kind), () => 1 + next(next(2) ? 12 : 600));
        peer.socket.end();
        await peer.closed;
      });
      t.true(HANDSHAKE_OUTCOMES[name].includes(outcome), `seed ${seed} ended as ${outcome}`);
      outcomes.add(outcome);
      endpoint.close();
    }
    t.deepEqual([...outcomes].sort(), HANDSHAKE_OUTCOMES[name]);
  });
}
