/** Short messages and their acknowledgements in the request ring. */
import test from 'ava';
import { sendPacket } from '../../../../dist/ffi/libc/unix-socket.js';
import { ConnectionMemory } from '../../../../dist/provider/soft/shm/connection-memory.js';
import { open, pair } from '../../../dat/helpers.js';
import { range } from '../../../helpers.js';
import {
  acceptNext,
  call,
  closeDescriptor,
  CONNECTION_MEMORY_SIZE,
  createSealedFile,
  DIRECTORY_SIZE,
} from './raw-peer.js';

const REVISION_WORD = 38;

async function withRawPeer(t, revision) {
  const { ia, pz } = open(t);
  const psp = ia.listen();
  const files = [DIRECTORY_SIZE, CONNECTION_MEMORY_SIZE].map((size) => createSealedFile('t', size));
  const shared = new ConnectionMemory(files[1], 0);
  shared.store(REVISION_WORD, revision);
  const socket = call(psp, files);
  t.teardown(() => {
    [socket, ...files].forEach(closeDescriptor);
    shared.release();
  });
  const ep = pz.createEndpoint({ requests: ia.createEventDispatcher() });
  await acceptNext(psp, ep);
  return { ep, memory: pz.allocate(8), shared, socket };
}

/**
 * Posts two sends to a peer of this revision, which never publishes its consumer index. The peer
 * replies once with each of `acknowledgements`. Returns how many sends have completed after each.
 */
async function completedByReplies(t, revision, acknowledgements) {
  const { ep, memory, shared, socket } = await withRawPeer(t, revision);
  ep.postSend(memory);
  ep.postSend(memory);
  const completed = [];
  for (const acknowledged of acknowledgements) {
    const received = ep.receive(memory);
    const slot = shared.requestsOut.nextSlot();
    shared.words.set([1, 8, 8, 0, 0, 0, acknowledged], slot + 1);
    shared.requestsOut.commit(slot);
    sendPacket(socket, { bytes: Uint8Array.of(1), descriptors: [] });
    await received;
    completed.push(ep.counters().sends);
  }
  return completed;
}

test('a reply completes the sends that it acknowledges, and no others', async (t) => {
  t.deepEqual(await completedByReplies(t, 2, [0, 3, -1, 1, 0, 2]), [0, 0, 0, 1, 1, 2]);
});

test("an earlier revision's reply acknowledges nothing", async (t) => {
  t.deepEqual(await completedByReplies(t, 0, [1, 2]), [0, 0]);
});

test('a peer of an earlier revision gets no batch', async (t) => {
  for (const revision of [0, 2, 3]) {
    const { ep, memory, shared } = await withRawPeer(t, revision);
    ep.cork();
    ep.postSend(memory);
    ep.postSend(memory);
    ep.uncork();
    t.is(shared.requestsIn.isBatchNext, revision === 3);
    t.is(shared.requestsIn.isReadyAt(1), revision < 3);
  }
});

for (const progress of ['adaptive', 'interrupt']) {
  test(`a send that gets no reply completes too, in ${progress} mode`, async (t) => {
    const { a, b } = await pair(t, {}, { progress });
    for (const [from, to] of [
      [a, b],
      [b, a],
      [a, b],
    ]) {
      const received = to.ep.receive(to.lmr);
      t.like(await from.ep.send(from.lmr.segment(0, 8)), { length: 8 });
      await received;
    }
  });
}

test('a short message keeps its bits at any length and offset, even those of a NaN', async (t) => {
  const { a, b } = await pair(t);
  const signalling = [1, 0, 0, 0, 0, 0, 0xf0, 0x7f];
  const negativeZero = [0, 0, 0, 0, 0, 0, 0, 0x80];
  a.lmr.bytes.set([...range(40), ...negativeZero, ...signalling, ...range(2100)]);
  for (const length of [...range(70), 1024, 1025, 2047, 2048]) {
    const offset = 8 * (length % 7) + (length % 2);
    b.lmr.bytes.fill(0xee);
    await Promise.all([b.ep.receive(b.lmr.segment(3)), a.ep.send(a.lmr.segment(offset, length))]);
    const sent = a.lmr.bytes.subarray(offset, offset + length);
    t.deepEqual([...b.lmr.bytes.subarray(2, length + 4)], [0xee, ...sent, 0xee]);
  }
});
