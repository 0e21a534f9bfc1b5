/**
 * An 8-byte ping-pong over UDP on loopback, with `udapl/cm` or with a connected node:dgram socket.
 * `LIBRARY server PORT` echoes for one client; `LIBRARY client PORT` prints the median half round
 * trip in µs. An empty datagram ends the server.
 */
import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import { performance } from 'node:perf_hooks';
import type { DatagramEvent } from '../../dat/index.js';
import { createId } from '../../protocols/cm/index.js';
import { median } from '../comparison.js';

const SIZE = 8;
const WARM_UP = 10_000;
const TRIPS = 15_000;
const host = '127.0.0.1';

const [library, role] = process.argv.slice(2);
const port = Number(process.argv[4]);

const micros: number[] = [];
let last = 0;

/** Records a round trip, and returns whether another is due. */
function lap(): boolean {
  const now = performance.now();
  micros.push((now - last) * 1000);
  last = now;
  if (micros.length < WARM_UP + TRIPS) return true;
  console.log(median(micros.slice(WARM_UP)) / 2);
  return false;
}

async function withDgram(): Promise<void> {
  const socket = createSocket('udp4');
  if (role === 'server') {
    socket.bind(port, host, () => console.log('listening'));
    const [first, from] = (await once(socket, 'message')) as [Buffer, { port: number }];
    socket.connect(from.port, host, () => socket.send(first));
    socket.on('message', (bytes) => (bytes.length > 0 ? socket.send(bytes) : socket.close()));
    return;
  }
  const ping = Buffer.alloc(SIZE, 1);
  socket.on('message', () => (lap() ? socket.send(ping) : socket.send('', () => socket.close())));
  socket.connect(port, host, () => socket.send(ping));
}

async function withUdapl(): Promise<void> {
  const id = createId({ portSpace: 'udp', adapter: 'soft' });
  await (role === 'server' ? id.listen({ host, port }) : id.resolveAddress({ host, port }));
  const evd = id.adapter.createEventDispatcher({ streams: ['datagram'] });
  const endpoint = id.createEndpoint({ requests: evd, receives: evd });
  const message = id.zone.allocate(SIZE).segment(0, SIZE);
  const suppress = { suppress: true };
  for (let count = 0; count < 2; count++) endpoint.postReceive(message);

  const more = role === 'server' ? ({ length }: DatagramEvent): boolean => length > 0 : lap;
  const subscription = evd.events$.subscribe((event) => {
    if (event.sender === undefined) throw new Error(`A datagram ended as ${event.status}`);
    if (more(event)) {
      endpoint.postSend(message, event.sender, suppress);
      endpoint.postReceive(message);
      return;
    }
    if (role === 'client') endpoint.postSend([], event.sender, suppress);
    subscription.unsubscribe();
    void id.close();
  });
  if (role === 'client') endpoint.postSend(message, (await id.connect()).handle, suppress);
  else {
    id.requests$.subscribe((request) => void request.accept({ endpoint }));
    console.log('listening');
  }
}

await (library === 'dgram' ? withDgram() : withUdapl());
