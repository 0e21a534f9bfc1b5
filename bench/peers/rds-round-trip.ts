/**
 * One end of 64-byte ping-pongs on an RDMA device, over a plain endpoint with promises or over
 * udapl/rds. Node starts slowly in the lab, so one process serves every round that its parent asks
 * for; the endpoint and the socket are never open together. It is run as `ROLE ADDRESS`.
 */
import { performance } from 'node:perf_hooks';
import { firstValueFrom } from 'rxjs';
import { openAdapter } from '../../dat/index.js';
import { createSocket } from '../../protocols/rds/index.js';
import { median } from '../comparison.js';
import { SIZE } from './rate.js';

export interface Round {
  readonly over: 'endpoint' | 'rds';
  readonly port: number;
  readonly warmUpMs: number;
}

const TRIPS = 2000;
const DEPTH = 64;

const [role, address] = process.argv.slice(2);
const isServer = role === 'server';
const reportToParent = (micros?: number): unknown => process.send?.({ micros });

/**
 * As `udapl perf` does, it reads the clock and calls `meanwhile` while the message is in flight.
 */
async function time(
  warmUpMs: number,
  send: () => unknown,
  receive: () => Promise<unknown>,
  meanwhile?: () => void,
): Promise<number> {
  const micros = new Float32Array(TRIPS);
  const trips = async (count: number): Promise<void> => {
    for (let trip = 0, last = performance.now(); trip < count; trip++) {
      send();
      const now = performance.now();
      micros[trip] = (now - last) * 1000;
      last = now;
      meanwhile?.();
      await receive();
    }
  };
  for (const start = performance.now(); performance.now() - start < warmUpMs;) await trips(200);
  await trips(TRIPS);
  return median([...micros]);
}

async function overEndpoint({ port, warmUpMs }: Round): Promise<number | undefined> {
  const adapter = openAdapter(address);
  const zone = adapter.createProtectionZone();
  const endpoint = zone.createEndpoint();
  const receiveBuffer = zone.allocate(SIZE).segment();
  const sendBuffer = zone.allocate(SIZE).segment();
  const posted = Array.from({ length: DEPTH - 1 }, () => endpoint.receive(receiveBuffer));
  const receive = (): Promise<{ length: number }> =>
    posted.shift() ?? endpoint.receive(receiveBuffer);
  const repost = (): void => void posted.push(endpoint.receive(receiveBuffer));
  let micros;
  if (isServer) {
    const { requests$ } = adapter.listen({ port });
    reportToParent();
    await (await firstValueFrom(requests$)).accept(endpoint);
    while ((await receive()).length > 0) {
      void endpoint.send(receiveBuffer);
      repost();
    }
  } else {
    await endpoint.connect({ host: address, port });
    micros = await time(warmUpMs, () => endpoint.send(sendBuffer), receive, repost);
    void endpoint.send(sendBuffer.slice(0, 0));
    await endpoint.closed;
  }
  adapter.close();
  return micros;
}

async function overRds({ port, warmUpMs }: Round): Promise<number | undefined> {
  const server = { address, port: 4000, servicePort: port };
  const socket = createSocket({ servicePort: isServer ? port : 0 });
  await socket.bind({ address, port: server.port });
  let micros;
  if (isServer) {
    reportToParent();
    for await (const message of socket) {
      if (message.data.length === 0) break;
      void socket.send(message.data, message);
    }
  } else {
    const message = Buffer.alloc(SIZE, 1);
    micros = await time(
      warmUpMs,
      () => socket.send(message, server),
      () => socket.receive(),
    );
    await Promise.all([socket.send('', server), socket.flush()]);
  }
  socket.close();
  return micros;
}

process.on('message', (round: Round) => {
  void (round.over === 'rds' ? overRds(round) : overEndpoint(round)).then((micros) => {
    if (!isServer) reportToParent(micros);
  });
});
