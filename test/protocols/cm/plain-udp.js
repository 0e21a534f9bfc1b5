/** A peer made of node:dgram and the table in docs/cm.md. */
import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import { promisify } from 'node:util';

export const QKEY = 0x01234567;

export const header = (kind) => Buffer.of(0x75, 0x64, 1, kind);

export function words(...values) {
  const bytes = Buffer.alloc(4 * values.length);
  values.forEach((value, index) => bytes.writeUInt32BE(value, 4 * index));
  return bytes;
}

export async function plainSocket(t) {
  const socket = createSocket('udp4').bind(0, '127.0.0.1');
  await once(socket, 'listening');
  t.teardown(() => socket.close());
  const send = promisify(socket.send.bind(socket));
  return {
    socket,
    port: socket.address().port,
    send: (parts, port) => send(Buffer.concat(parts), port, '127.0.0.1'),
  };
}
