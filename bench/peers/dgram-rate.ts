/**
 * 64-byte datagrams over node:dgram at its fastest: a connected socket, no callback for each send,
 * and the largest receive buffer. `client PORT` prints how many a second the server received.
 */
import { createSocket } from 'node:dgram';
import { rateMeter, SIZE } from './rate.js';

const HOST = '127.0.0.1';
const BURST = 256;

const role = process.argv[2];
const port = Number(process.argv[3]);
const socket = createSocket({ type: 'udp4', recvBufferSize: 1 << 26 });

if (role === 'server') {
  let client = 0;
  const count = rateMeter((rate) => socket.send(`${rate}`, client, HOST, () => socket.close()));
  socket.once('message', (_, from) => (client = from.port));
  socket.on('message', count).bind(port, HOST, () => console.log('listening'));
} else {
  const message = Buffer.alloc(SIZE, 1);
  let isDone = false;
  const flood = (): void => {
    if (isDone) return;
    for (let n = 0; n < BURST; n++) socket.send(message);
    setImmediate(flood);
  };
  socket.once('message', (rate) => {
    isDone = true;
    console.log(rate.toString());
    socket.close();
  });
  // Sends fail with ECONNREFUSED once the server has closed.
  socket.on('error', () => undefined).connect(port, HOST, flood);
}
