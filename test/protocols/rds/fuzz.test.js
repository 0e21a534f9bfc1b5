/** Damaged frames and private data, and random cuts. FUZZ_RUNS sets how many, and FUZZ_SEED which. */
import { fork } from 'node:child_process';
import { once } from 'node:events';
import ava from 'ava';
import fc from 'fast-check';
import { Violation } from '../../../dist/protocols/rds/counters.js';
import {
  decodeConnectPrivate,
  encodeConnectPrivate,
} from '../../../dist/protocols/rds/handshake.js';
import { Reassembler } from '../../../dist/protocols/rds/reassembler.js';
import { Header, writeHeader } from '../../../dist/protocols/rds/wire.js';
import { fuzzSettings } from '../../fuzz-settings.js';
import { until } from '../../helpers.js';
import { fullMatrix, quickOrFull } from '../../matrix.js';
import { checksum, fragments, frame, connectPrivate, parse } from './frames.js';
import { ALL_LINKS, bound, connectionsOf, freshAddress, MIB, pattern } from './helpers.js';
import { ScriptedPeer } from './scripted-peer.js';

const test = ava.serial;
const SETTINGS = fuzzSettings(quickOrFull(150, 1000));
const PORT = 4001;
const SOURCE = pattern(13_000);

const viewOf = (bytes) => new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
const edge = fc.constantFrom(0, 1, 4095, 4096, 4097, 8192, MIB, MIB + 1, 2 ** 31, 2 ** 32 - 1);

const sound = fc
  .record({
    sequence: fc.integer({ min: 1, max: 20 }),
    ack: fc.nat(20),
    from: fc.integer({ min: 1, max: 65535 }),
    to: fc.constantFrom(0, 1, 2, PORT, PORT),
    flags: fc.constantFrom(0, 0, 1, 2, 4, 6, 255),
    credits: fc.nat(255),
    extensions: fc.array(fc.oneof(fc.nat(4), fc.constant(0x81), fc.nat(255)), {
      maxLength: 16,
      size: 'max',
    }),
    size: fc.oneof(fc.nat(64), fc.constantFrom(4096, 4097, 8192, 13_000)),
  })
  .map(({ size, ...fields }) => fragments(fields, SOURCE.subarray(0, size)));

const damage = fc.record({
  kind: fc.constantFrom('bit', 'word', 'cut', 'pad', 'drop', 'repeat', 'ack'),
  index: fc.nat(),
  at: fc.nat(),
  value: edge,
  // Most damage gets a right checksum again, or it would go no further than that test.
  mended: fc.nat(4).map(Boolean),
});

const conversation = fc
  .tuple(fc.array(sound, { minLength: 1, maxLength: 6 }), fc.array(damage, { maxLength: 3 }))
  .map(([messages, damages]) => damages.reduce(apply, messages.flat()));

function apply(frames, { kind, index, at, value, mended }) {
  const target = index % frames.length;
  let bytes = Buffer.from(frames[target]);
  if (bytes.length < 48) return frames;
  if (kind === 'bit') bytes[at % 48] ^= 1 << (index % 8);
  if (kind === 'word') bytes.writeUInt32BE(value, (at % 12) * 4);
  if (mended) bytes.writeUInt16BE(checksum(bytes), 30);
  if (kind === 'cut') bytes = bytes.subarray(0, 1 + (at % bytes.length));
  if (kind === 'pad') bytes = Buffer.concat([bytes, SOURCE.subarray(0, 1 + (at % 9))]);
  const others = {
    drop: frames.length > 1 ? [] : [bytes],
    repeat: [bytes, bytes],
    ack: [frame({}), bytes],
  };
  return frames.toSpliced(target, 1, ...(others[kind] ?? [bytes]));
}

test('the parser returns a message only as it was sent, and otherwise a violation', (t) => {
  const outcomes = new Set();
  const check = (frames) => {
    const reassembler = new Reassembler();
    let parts = [];
    try {
      // A longer frame does not fit a receive, so the parser never sees one.
      for (const bytes of frames.filter(({ length }) => length <= 4144)) {
        const slot = Buffer.alloc(4144, 0xa5).fill(bytes, 0, bytes.length);
        const payload = (length) => slot.subarray(48, 48 + length);
        const whole = reassembler.push({ view: viewOf(slot), payload }, bytes.length);
        if (!parse(bytes).isSound && bytes.readUInt16BE(30) % 0xffff !== 0) return false;
        parts.push(bytes.subarray(48));
        if (whole === undefined) continue;
        if (whole.length !== parse(bytes).length || !Buffer.concat(parts).equals(whole))
          return false;
        outcomes.add(whole.length > 4096 ? 'long' : 'short');
        parts = [];
      }
    } catch (error) {
      if (!(error instanceof Violation)) throw error;
      outcomes.add(error.counter);
    }
    return true;
  };
  fc.assert(fc.property(conversation, check), SETTINGS);
  t.deepEqual([...outcomes].sort(), [
    'badChecksums',
    'badFragments',
    'badLengths',
    'long',
    'short',
  ]);
});

test('a header that we write reads back the same, with a checksum that others accept', (t) => {
  const envelope = fc.record({
    sequence: fc.maxSafeNat(),
    ack: fc.maxSafeNat(),
    length: fc.nat(MIB),
    sourcePort: fc.nat(65535),
    destinationPort: fc.nat(65535),
    flags: fc.nat(255),
    credits: fc.nat(255),
  });
  const extension = fc.oneof(
    fc.constant({}),
    fc.record({ cookie: fc.bigInt(0n, 2n ** 96n - 1n) }),
    fc.record({ rdmaKey: fc.nat(2 ** 32 - 1) }),
  );
  const check = (fields, extra) => {
    const bytes = Buffer.alloc(48, 0xa5);
    const read = new Header();
    const written = { cookie: undefined, rdmaKey: undefined, ...fields, ...extra };
    writeHeader(viewOf(bytes), written, written.ack, written.credits);
    read.read(viewOf(bytes));
    const { isSound, sequence, ack } = parse(bytes);
    const isSame = Object.entries(written).every(([name, value]) => read[name] === value);
    return isSame && isSound && sequence === written.sequence && ack === written.ack;
  };
  t.notThrows(() => fc.assert(fc.property(envelope, extension, check), SETTINGS));
});

test('private data is read, or is a violation', (t) => {
  const ends = { source: '127.0.0.2', destination: '127.0.0.3' };
  const outcomes = new Set();
  const changes = fc.array(fc.tuple(fc.nat(31), fc.nat(255)), { maxLength: 3 });
  const check = (kind, changes, length) => {
    const bytes = Buffer.concat([connectPrivate(ends.source, ends.destination)], length);
    for (const [at, value] of changes) bytes[at] = value;
    try {
      const read = decodeConnectPrivate(kind, bytes, ends);
      outcomes.add('read');
      t.deepEqual(decodeConnectPrivate('answer', encodeConnectPrivate(read), ends), read);
    } catch (error) {
      if (!(error instanceof Violation)) throw error;
      outcomes.add(error.counter);
    }
  };
  const kinds = fc.constantFrom('request', 'answer');
  fc.assert(fc.property(kinds, changes, fc.nat(196), check), SETTINGS);
  t.deepEqual([...outcomes].sort(), ['badHandshakes', 'badVersions', 'read']);
});

test('a live socket outlasts damaged conversations, and so does its other peer', async (t) => {
  const socket = await bound(t, { port: PORT });
  const bystander = await bound(t);
  const peer = new ScriptedPeer(t, socket);
  peer.point.close();
  let heard = 0;
  socket.messages$.subscribe(({ address }) => address === peer.address && heard++);
  const converse = async (frames, credits) => {
    t.timeout(60_000);
    await peer.connect({ credits });
    await peer.send(...frames);
    peer.endpoint.close();
    await bystander.send('still there?', socket.address());
    await bystander.flush();
  };
  const runs = { ...SETTINGS, numRuns: Math.ceil(SETTINGS.numRuns / 10) };
  await fc.assert(fc.asyncProperty(conversation, fc.constantFrom(0, 1, 200), converse), runs);
  await until(() => heard > 0);
  t.like(connectionsOf(bystander), [{ state: 'connected', lastError: undefined }]);
});

function startMember(t, settings) {
  const child = fork(new URL('member.js', import.meta.url), [JSON.stringify(settings)]);
  t.teardown(() => child.kill());
  const exited = once(child, 'exit').then(([status]) => status);
  const ended = async () => Promise.reject(new Error(`A member exited with ${await exited}`));
  return {
    child,
    exited,
    next: async () => (await Promise.race([once(child, 'message'), ended()]))[0],
  };
}

// It is too costly for the quick run, but `npm run fuzz` gives it new seeds.
const longTest = fullMatrix || process.env.FUZZ_SEED ? test : () => undefined;

longTest(
  '100,000 messages among three processes survive over 100 cuts, once and in order',
  async (t) => {
    const TOTAL = 100_000;
    const CUTS = 120;
    const count = Math.ceil(TOTAL / 6);
    // The third has no shared memory, so both links are cut.
    const members = [ALL_LINKS, ALL_LINKS, ['tcp']].map((links, index) =>
      startMember(t, {
        links,
        count,
        cuts: CUTS / 3,
        seed: SETTINGS.seed * 3 + index,
        address: freshAddress(),
      }),
    );
    const addresses = await Promise.all(members.map(({ next }) => next()));
    for (const { child } of members) child.send(addresses);
    await Promise.all(members.map(({ next }) => next()));
    for (const { child } of members) child.send('report');
    const reports = await Promise.all(members.map(({ next }) => next()));
    const total = (name) => reports.reduce((sum, report) => sum + report[name], 0);
    t.log({
      seed: SETTINGS.seed,
      cuts: total('cuts'),
      disconnects: total('disconnects'),
      resent: total('retransmitted'),
    });
    for (const report of reports) t.like(report, { faults: [], counts: [count, count] });
    t.true(total('received') >= TOTAL && total('disconnects') / 2 >= 100);
    t.true(total('retransmitted') > 0 && total('congestedSends') > 0);
    t.deepEqual(await Promise.all(members.map(({ exited }) => exited)), [0, 0, 0]);
  },
);
