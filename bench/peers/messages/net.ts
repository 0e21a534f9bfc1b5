/**
 * Length-prefixed messages over node:net, written for speed: no Nagle delay, a burst corked into
 * one system call, large messages written without a copy, and none copied unless a read splits it.
 */
import { once } from 'node:events';
import { connect, createServer, type OnReadOpts, type Socket } from 'node:net';
import { text } from 'node:stream/consumers';
import { type End, HOST, type Plan } from './end.js';

const PREFIX = 4;
const READ_SIZE = 1 << 22;

/** Cuts chunks into messages. One that spans chunks is put together in memory from `allocate`. */
function parser(
  allocate: (length: number) => Buffer,
  emit: (message: Uint8Array) => void,
): (chunk: Buffer, end: number) => void {
  const prefix = Buffer.alloc(PREFIX);
  let partial: Buffer | undefined;
  let filled = 0;
  return (chunk, end) => {
    for (let at = 0; at < end;) {
      if (partial === undefined && end - at >= PREFIX) {
        const length = chunk.readUInt32LE(at);
        at += PREFIX;
        if (at + length <= end) {
          emit(new Uint8Array(chunk.buffer, chunk.byteOffset + at, length));
          at += length;
          continue;
        }
        partial = allocate(length);
      }
      partial ??= prefix;
      const copied = chunk.copy(partial, filled, at, end);
      at += copied;
      if ((filled += copied) < partial.length) return;
      filled = 0;
      if (partial === prefix) {
        partial = allocate(prefix.readUInt32LE());
        if (partial.length > 0) continue;
      }
      emit(partial);
      partial = undefined;
    }
  };
}

export async function netEnd({ kind, size, isServer, port, onMessage }: Plan): Promise<End> {
  const borrow = kind === 'net-borrow';
  const reused = Buffer.alloc(size);
  const parse = parser(
    (length) => (borrow ? reused.subarray(0, length) : Buffer.allocUnsafe(length)),
    (message) => end.onMessage(message.length),
  );
  // `onread` works only on the connecting socket, so the server connects back to the client.
  const buffer = Buffer.alloc(READ_SIZE);
  const onread = { buffer, callback: (length: number) => (parse(buffer, length), true) };
  const socket = await (isServer
    ? connectBack(port, borrow ? onread : undefined)
    : awaitConnectBack(port));
  socket.on('data', (chunk: Buffer) => parse(chunk, chunk.length));

  const body = Buffer.alloc(size, 1);
  const head = Buffer.from(Uint32Array.of(size).buffer);
  const pack = (count: number): Buffer => {
    const bytes = Buffer.allocUnsafe(count * (PREFIX + size));
    for (let at = 0; at < bytes.length; at += PREFIX + size) {
      bytes.writeUInt32LE(size, at);
      bytes.set(body, at + PREFIX);
    }
    return bytes;
  };
  const end: End = {
    onMessage: (length) => onMessage(length, end),
    sendOne: () => socket.write(pack(1)),
    async sendMany(count) {
      socket.cork();
      if (kind === 'net-packed') socket.write(pack(count));
      else if (size <= 1024) for (let i = 0; i < count; i++) socket.write(pack(1));
      else for (let i = 0; i < 2 * count; i++) socket.write(i % 2 === 0 ? head : body);
      socket.uncork();
      if (socket.writableNeedDrain) await once(socket, 'drain');
    },
    sendEndMarker: () => socket.write(Buffer.alloc(PREFIX)),
    close: () => new Promise((resolve) => socket.end(resolve)),
  };
  return end;
}

async function acceptOne(port: number, onListening: (port: number) => void): Promise<Socket> {
  const server = createServer({ noDelay: true }).listen(port, HOST);
  await once(server, 'listening');
  onListening((server.address() as { port: number }).port);
  const [socket] = (await once(server, 'connection')) as [Socket];
  server.close();
  return socket;
}

/** The server's side: reads the client's port from a first connection, and connects to it. */
async function connectBack(port: number, onread: OnReadOpts | undefined): Promise<Socket> {
  const caller = await acceptOne(port, () => console.log('listening'));
  return connect({ host: HOST, port: Number(await text(caller)), noDelay: true, onread });
}

/** The client's side: listens, and sends its port to the server. */
function awaitConnectBack(port: number): Promise<Socket> {
  return acceptOne(0, (own) => connect({ host: HOST, port }).end(`${own}`).resume());
}
