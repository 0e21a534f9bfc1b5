/**
 * 64-byte messages over udapl/rds, with `await send` and default settings. It is run as
 * `ROLE TEST ADDRESS SERVICE_PORT LINK`; the client prints messages a second for `rate`, and the
 * median in µs for `round-trip`.
 */
import { performance } from 'node:perf_hooks';
import { createSocket, info } from '../../protocols/rds/index.js';
import { median } from '../comparison.js';
import { rateMeter, SIZE } from './rate.js';

const WARM_UP_MS = 4000;
const TRIPS = 5000;

const [role, test, address, port, link] = process.argv.slice(2);
const server = { address, port: 4000, servicePort: Number(port) };
const message = Buffer.alloc(SIZE, 1);
const socket = createSocket({ servicePort: role === 'server' ? server.servicePort : 0 });
await socket.bind({ address, port: server.port });

async function echo(): Promise<void> {
  for await (const each of socket) {
    if (each.data.length === 0) return;
    await socket.send(each.data, each);
  }
}

async function count(): Promise<void> {
  const client = await socket.receive();
  const rate = await new Promise<number>((resolve) =>
    socket.messages$.subscribe(rateMeter(resolve)),
  );
  await socket.send(`${rate}`, client);
  await socket.flush();
}

/** The sends end when the socket closes. */
async function flood(): Promise<number> {
  const sendAll = async (): Promise<never> => {
    for (;;) await socket.send(message, server);
  };
  const { data } = await Promise.race([socket.receive(), sendAll()]);
  return Number(data.toString());
}

/** Like `udapl perf`, it reads the clock while the message travels. */
async function pingPong(): Promise<number> {
  const micros = new Float32Array(TRIPS);
  const trips = async (count: number): Promise<void> => {
    for (let trip = 0, last = performance.now(); trip < count; trip++) {
      await socket.send(message, server);
      const now = performance.now();
      micros[trip] = (now - last) * 1000;
      last = now;
      await socket.receive();
    }
  };
  for (const start = performance.now(); performance.now() - start < WARM_UP_MS;) await trips(500);
  await trips(TRIPS);
  return median([...micros]);
}

if (role === 'server') {
  console.log('listening');
  await (test === 'rate' ? count() : echo());
} else {
  await socket.send(message, { ...server, port: 0 });
  await socket.receive();
  const used = info().connections[0].link;
  if (used !== link) throw new Error(`It ran over ${used}, not ${link}`);
  console.log(await (test === 'rate' ? flood() : pingPong()));
  if (test !== 'rate') await Promise.all([socket.send('', server), socket.flush()]);
}
socket.close();
