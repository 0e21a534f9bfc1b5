/**
 * Length-prefixed messages over node:net, written for speed: no Nagle delay, a burst corked into
 * one system call, large messages written without a copy, and none copied unless a read splits it.
 */
import { once } from 'node:events';
import { type AddressInfo, connect, createServer, type OnReadOpts, type Socket } from 'node:net';
import { json } from 'node:stream/consumers';
import { parser, PREFIX } from '../length-prefix.js';
import { type End, HOST, type Plan } from './end.js';

const READ_SIZE = 1 << 22;

export async function netEnd(plan: Plan): Promise<End> {
  const { kind, size, isServer, onMessage } = plan;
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
    ? connectBack(plan, borrow ? onread : undefined)
    : awaitConnectBack(plan));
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
  const uncork = (): void => socket.uncork();
  function sendInTick(): Promise<unknown> | undefined {
    if (socket.writableCorked === 0) {
      socket.cork();
      process.nextTick(uncork);
    }
    return socket.write(pack(1)) ? undefined : once(socket, 'drain');
  }
  const end: End = {
    onMessage: (length) => onMessage(length, end),
    sendOne: () => socket.write(pack(1)),
    async sendMany(count) {
      if (kind === 'net-await') {
        for (let i = 0; i < count; i++) await sendInTick();
        return;
      }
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

type Address = { readonly host: string; readonly port: number } | { readonly path: string };

/** A Unix socket has an abstract name, which leaves no file behind. */
const addressOf = ({ link, port }: Plan, isBack: boolean): Address =>
  link === 'tcp'
    ? { host: HOST, port: isBack ? 0 : port }
    : { path: `\0udapl-bench-${port}${isBack ? '-back' : ''}` };

async function acceptOne(address: Address, onListening: (bound: Address) => void): Promise<Socket> {
  const server = createServer({ noDelay: true }).listen(address);
  await once(server, 'listening');
  const { port } = server.address() as AddressInfo;
  onListening('path' in address ? address : { ...address, port });
  const [socket] = (await once(server, 'connection')) as [Socket];
  server.close();
  return socket;
}

/** The server's side: reads the client's address from a first connection, and connects to it. */
async function connectBack(plan: Plan, onread: OnReadOpts | undefined): Promise<Socket> {
  const caller = await acceptOne(addressOf(plan, false), () => console.log('listening'));
  return connect({ ...((await json(caller)) as Address), noDelay: true, onread });
}

/** The client's side: listens, and sends its address to the server. */
function awaitConnectBack(plan: Plan): Promise<Socket> {
  return acceptOne(addressOf(plan, true), (own) =>
    connect(addressOf(plan, false)).end(JSON.stringify(own)).resume(),
  );
}
