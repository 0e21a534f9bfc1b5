/**
 * An 8-byte ping-pong over node:net at its fastest: no Nagle delay, and reads into one buffer.
 * `server PORT` echoes for one client; `client PORT` prints the median half round trip in µs.
 */
import { connect, createServer } from 'node:net';
import { performance } from 'node:perf_hooks';
import { median } from '../comparison.js';

const SIZE = 8;
const WARM_UP = 10_000;
const TRIPS = 15_000;
const HOST = '127.0.0.1';

const role = process.argv[2];
const port = Number(process.argv[3]);

if (role === 'server') {
  const server = createServer({ noDelay: true }, (socket) => {
    server.close();
    socket.on('data', (bytes) => socket.write(bytes));
  }).listen(port, HOST, () => console.log('listening'));
} else {
  const ping = Buffer.alloc(SIZE, 1);
  const micros: number[] = [];
  let received = 0;
  let last = 0;
  const callback = (length: number): boolean => {
    if ((received += length) % SIZE !== 0) return true;
    if (received < (WARM_UP + TRIPS) * SIZE) socket.write(ping);
    else socket.end(() => console.log(median(micros.slice(WARM_UP)) / 2));
    const now = performance.now();
    micros.push((now - last) * 1000);
    last = now;
    return true;
  };
  const onread = { buffer: Buffer.alloc(SIZE), callback };
  const socket = connect({ port, host: HOST, noDelay: true, onread });
  socket.write(ping);
}
