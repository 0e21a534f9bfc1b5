/** A peer that speaks the link's formats by hand, so that it can get them wrong. */
import { firstValueFrom } from 'rxjs';
import { createSealedFile } from '../../../../dist/ffi/libc/memfd.js';
import { connectToName, sendPacket } from '../../../../dist/ffi/libc/unix-socket.js';
import { closeDescriptor } from '../../../../dist/ffi/ownership.js';
import { CONNECTION_MEMORY_SIZE } from '../../../../dist/provider/soft/shm/connection-memory.js';
import { DIRECTORY_SIZE } from '../../../../dist/provider/soft/shm/directory.js';
import { encodeGreeting, socketName } from '../../../../dist/provider/soft/shm/greeting.js';

export { closeDescriptor, createSealedFile, DIRECTORY_SIZE, CONNECTION_MEMORY_SIZE };

export const GREETING = encodeGreeting({
  kind: 'request',
  pid: process.pid,
  thread: process.pid,
  domain: 1,
  queuePair: 2,
  maxReadsIn: 4,
  maxReadsOut: 4,
  port: 1024,
  nonceAddress: 0,
  from: '127.0.0.1',
  to: '127.0.0.1',
  privateData: new Uint8Array(0),
});

export const callSilently = ({ port }) => connectToName(socketName({ address: '127.0.0.1', port }));

export function call(psp, descriptors, bytes = GREETING) {
  const socket = callSilently(psp);
  sendPacket(socket, { bytes, descriptors });
  return socket;
}

export async function acceptNext(psp, endpoint) {
  const request = await firstValueFrom(psp.requests$);
  await request.accept(endpoint);
}
