import { closeSync, ftruncateSync, mkdtempSync, openSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setImmediate } from 'node:timers/promises';
import test from 'ava';
import { peerHasClosed } from '../../../../dist/ffi/libc/unix-socket.js';
import { open } from '../../../dat/helpers.js';
import {
  acceptNext,
  call,
  callSilently,
  closeDescriptor,
  createSealedFile,
  DIRECTORY_SIZE,
  GREETING,
  CONNECTION_MEMORY_SIZE,
} from './raw-peer.js';

function sealed(t, size) {
  const file = createSealedFile('test', size);
  t.teardown(() => closeDescriptor(file));
  return file;
}

function shrinkable(t, size) {
  const folder = mkdtempSync(join(tmpdir(), 'udapl-'));
  const file = openSync(join(folder, 'memory'), 'w+');
  ftruncateSync(file, size);
  t.teardown(() => (closeSync(file), rmSync(folder, { recursive: true })));
  return file;
}

const BAD_MEMORY = {
  'an arena that can shrink': (t) => [
    shrinkable(t, DIRECTORY_SIZE),
    sealed(t, CONNECTION_MEMORY_SIZE),
  ],
  'a mailbox that can shrink': (t) => [
    sealed(t, DIRECTORY_SIZE),
    shrinkable(t, CONNECTION_MEMORY_SIZE),
  ],
  'too small an arena': (t) => [sealed(t, DIRECTORY_SIZE - 1), sealed(t, CONNECTION_MEMORY_SIZE)],
  'too small a mailbox': (t) => [sealed(t, DIRECTORY_SIZE), sealed(t, CONNECTION_MEMORY_SIZE - 1)],
};

for (const [name, descriptors] of Object.entries(BAD_MEMORY)) {
  test(`${name} fails the accept`, async (t) => {
    const { ia, pz } = open(t);
    const psp = ia.listen();
    const socket = call(psp, descriptors(t));
    await t.throwsAsync(acceptNext(psp, pz.createEndpoint()), { message: /not sealed/ });
    t.true(peerHasClosed(socket));
    closeDescriptor(socket);
  });
}

test('bad greetings and idle callers do not lock out a good client', async (t) => {
  const { ia, pz } = open(t);
  const psp = ia.listen();
  const files = [sealed(t, DIRECTORY_SIZE), sealed(t, CONNECTION_MEMORY_SIZE)];
  const future = Uint8Array.of(2, ...GREETING.subarray(1));
  const sockets = [
    call(psp, []),
    call(psp, files.slice(1)),
    call(psp, files, GREETING.subarray(0, 100)),
    call(psp, files, future),
    call(psp, files, Buffer.concat([GREETING, Buffer.alloc(1000)])),
  ];
  while (!sockets.every(peerHasClosed)) await setImmediate();
  for (let i = 0; i < 200; i++) sockets.push(callSilently(psp));
  t.teardown(() => sockets.forEach(closeDescriptor));
  const client = pz.createEndpoint();
  await Promise.all([client.connect({ port: psp.port }), acceptNext(psp, pz.createEndpoint())]);
  t.is(client.link, 'shm');
  t.true(peerHasClosed(sockets[5]), 'the oldest idle caller was dropped');
});
