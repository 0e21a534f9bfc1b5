/**
 * 64-byte messages over udapl/rds, with `await send` and default settings. It is run as
 * `LINK ROLE SERVICE_PORT`; the client prints how many a second the server received.
 */
import { createSocket } from '../../protocols/rds/index.js';
import { rateMeter, SIZE } from './rate.js';

const [link, role, port] = process.argv.slice(2);
const server = { address: '127.0.0.1', port: 4000, servicePort: Number(port) };
const socket = createSocket({
  adapter: 'soft',
  adapterOptions: { links: [link as 'shm' | 'tcp'] },
  servicePort: role === 'server' ? server.servicePort : 0,
});
await socket.bind({ port: server.port });

/** Sends until the socket closes, which rejects the send. */
async function flood(): Promise<never> {
  const message = Buffer.alloc(SIZE, 1);
  for (;;) await socket.send(message, server);
}

if (role === 'server') {
  console.log('listening');
  const client = await socket.receive();
  const rate = await new Promise<number>((done) => socket.messages$.subscribe(rateMeter(done)));
  await socket.send(`${rate}`, client);
  await socket.flush();
} else console.log((await Promise.race([socket.receive(), flood()])).data.toString());
socket.close();
