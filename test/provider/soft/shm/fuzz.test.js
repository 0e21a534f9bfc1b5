import { setImmediate } from 'node:timers/promises';
import test from 'ava';
import fc from 'fast-check';
import { sendPacket } from '../../../../dist/ffi/libc/unix-socket.js';
import { ConnectionMemory } from '../../../../dist/provider/soft/shm/connection-memory.js';
import { decodeGreeting } from '../../../../dist/provider/soft/shm/greeting.js';
import { open } from '../../../dat/helpers.js';
import { fuzzSettings } from '../../../fuzz-settings.js';
import { quickOrFull } from '../../../matrix.js';
import {
  acceptNext,
  call,
  closeDescriptor,
  createSealedFile,
  DIRECTORY_SIZE,
  GREETING,
  CONNECTION_MEMORY_SIZE,
} from './raw-peer.js';

const SETTINGS = fuzzSettings(quickOrFull(100, 400));
const PAGE = 4096;
const UNTOUCHED = 0xee;

/** Mostly what is nearly right, so that a run gets past the first check. */
const mostly = (...usual) =>
  fc.oneof({ weight: 9, arbitrary: fc.constantFrom(...usual) }, fc.integer());

const descriptor = fc.record({
  ring: fc.constantFrom('requestsOut', 'requestsOut', 'requestsOut', 'responsesOut'),
  opcode: mostly(1, 1, 2, 2, 3, 4, 5, 6, 7, 8, 8),
  flags: mostly(0, 0, 0, 0x10, 0x20, 0x40),
  location: mostly(0, 0x100, 0x200, 0x300),
  total: mostly(0, 1, 2, 8, 8, 32, 33, PAGE, PAGE + 1, -1),
  piece: fc.option(mostly(0, 1, 32, 33, PAGE), { freq: 2 }),
  key: fc.oneof({ weight: 9, arbitrary: fc.constant(null) }, fc.integer()),
  offset: mostly(0, 0, 8, PAGE - 8, PAGE - 1, PAGE, -1),
  recordLength: mostly(4, 4, 0, 29, PAGE + 1),
  body: fc.oneof(
    mostly(0, 64, 2 ** 16 - 8, 2 ** 16, -1).map((offset) => Int32Array.of(offset)),
    fc
      .tuple(
        mostly(DIRECTORY_SIZE, DIRECTORY_SIZE + PAGE, 0, NaN),
        mostly(PAGE, PAGE, 2 * PAGE, 0, Infinity),
        mostly(0, 0, PAGE - 1, 0.5, -1, NaN),
      )
      .map((reference) => Float64Array.from(reference)),
  ),
});
const controlWords = fc.array(
  fc.tuple(fc.constantFrom(0, 1, 32, 33, 34, 35, 36), mostly(0, 1, 2, 3)),
  {
    maxLength: 2,
  },
);

function put(shared, remote, given) {
  const { ring, opcode, flags, location, total, piece, key, offset, body, recordLength } = given;
  const data = shared[ring].layout.data / 4;
  shared.words.fill(recordLength, data, data + 32);
  const slot = shared[ring].nextSlot();
  const address = BigInt(remote.address) + BigInt(offset);
  const [low, high] = [address, address >> 32n].map((part) => Number(BigInt.asIntN(32, part)));
  const head = [opcode | flags | location, total, piece ?? total, key ?? remote.key, low, high, 0];
  shared.words.set([...head, ...new Int32Array(body.buffer)], slot + 1);
  shared[ring].commit(slot);
}

test('whatever is in the rings, work settles once and no other byte changes', async (t) => {
  const { ia, pz } = open(t);
  const psp = ia.listen();
  // Of five pages, the second is open to the peer and the fourth takes receives and reads.
  const whole = pz.allocate(5 * PAGE);
  const page = (index) => whole.bytes.subarray(index * PAGE, (index + 1) * PAGE);
  const access = ['remote-read', 'remote-write', 'remote-atomic'];
  const remote = pz.register(page(1), { access }).remote();
  const sink = whole.segment(3 * PAGE, PAGE);
  const reached = new Set();

  const run = async (descriptors, words) => {
    whole.bytes.fill(UNTOUCHED);
    const files = [DIRECTORY_SIZE + PAGE, CONNECTION_MEMORY_SIZE].map((size) =>
      createSealedFile('t', size),
    );
    const shared = new ConnectionMemory(files[1], 0);
    const socket = call(psp, files);
    const ep = pz.createEndpoint();
    await acceptNext(psp, ep);
    const work = [ep.receive(sink), ep.receive(sink), ep.read(sink, remote), ep.send(sink)];
    for (const each of descriptors) put(shared, remote, each);
    for (const [word, value] of words) shared.store(word, value);
    sendPacket(socket, { bytes: Uint8Array.of(1), descriptors: [] });
    ia.progress();
    await setImmediate();
    [socket, ...files].forEach(closeDescriptor);
    const outcomes = await Promise.allSettled(work);
    await ep.closed;
    ep.close();
    shared.memory.unmap();
    if (outcomes[0].status === 'fulfilled') reached.add('a receive');
    if (page(1).some((byte) => byte !== UNTOUCHED)) reached.add('a write');
    return [0, 2, 4].every((index) => page(index).every((byte) => byte === UNTOUCHED));
  };
  const descriptors = fc.array(descriptor, { minLength: 1, maxLength: 6 });
  await fc.assert(fc.asyncProperty(descriptors, controlWords, run), SETTINGS);
  t.deepEqual([...reached].sort(), ['a receive', 'a write']);
});

test('a damaged greeting is read or refused', (t) => {
  const damage = fc.array(fc.tuple(fc.nat(GREETING.length - 1), fc.nat(255)), { maxLength: 4 });
  const check = (changes, length) => {
    const bytes = Uint8Array.from({ length }, (_, index) => GREETING[index] ?? 0);
    for (const [index, value] of changes) bytes[index] = value;
    try {
      const { port, privateData } = decodeGreeting(bytes);
      return port >= 1 && port <= 65535 && privateData.length === length - GREETING.length;
    } catch (error) {
      return error.message === 'its greeting is malformed';
    }
  };
  t.notThrows(() => fc.assert(fc.property(damage, fc.nat(800), check), SETTINGS));
});
