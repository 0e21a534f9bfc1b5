/** Messages over a pair of zeromq.js dealer sockets, with the default high-water marks. */
import { createRequire } from 'node:module';
import { ZEROMQ } from '../../requirements.js';
import { type End, HOST, type Plan } from './end.js';

interface Dealer extends AsyncIterable<Buffer[]> {
  bind(address: string): Promise<void>;
  connect(address: string): void;
  send(message: Buffer): Promise<void>;
  receive(): Promise<Buffer[]>;
  close(): void;
}

/** ZeroMQ does not report a peer's close, so the client ends with a message of this length. */
const GOODBYE_SIZE = 1;

export async function zeromqEnd({ link, size, isServer, port, onMessage }: Plan): Promise<End> {
  const zeromq = createRequire(import.meta.url)(ZEROMQ.path) as { Dealer: new () => Dealer };
  const socket = new zeromq.Dealer();
  const address = link === 'tcp' ? `tcp://${HOST}:${port}` : `ipc://@udapl-bench-${port}`;
  if (isServer) {
    await socket.bind(address);
    console.log('listening');
  } else socket.connect(address);

  const message = Buffer.alloc(size, 1);
  // With a receive pending during its stream of sends, the client sometimes hangs. So it receives
  // only when it expects an answer.
  async function exchange(request: Buffer): Promise<void> {
    await socket.send(request);
    if (!isServer) end.onMessage((await socket.receive())[0].length);
  }
  const end: End = {
    onMessage: (length) => onMessage(length, end),
    sendOne: () => void exchange(message),
    async sendMany(count) {
      for (let i = 0; i < count; i++) await socket.send(message);
    },
    sendEndMarker: () => void exchange(Buffer.alloc(0)),
    async close() {
      await socket.send(Buffer.alloc(GOODBYE_SIZE));
      socket.close();
    },
  };
  async function iterate(): Promise<void> {
    for await (const [{ length }] of socket) {
      if (length === GOODBYE_SIZE) socket.close();
      else end.onMessage(length);
    }
  }
  if (isServer) void iterate();
  return end;
}
