/** `console.log` of a public object shows its public state, and none of the library's. */
import { inspect } from 'node:util';
import test from 'ava';
import { firstValueFrom } from 'rxjs';
import { openAdapter } from 'udapl';
import * as channels from 'udapl/channel';
import { createId } from 'udapl/cm';
import { createSocket } from 'udapl/rds';
import * as rpc from 'udapl/rpc';
import { setUp } from '../mad/fake-driver.js';
import { jobFor } from './mpi/jobs.js';

const SOFT = { adapter: 'soft' };

function checkPrinted(t, object, pattern) {
  // A finite depth keeps the text of a failure small enough to report.
  const text = inspect(object, { depth: 6, breakLength: Infinity });
  t.regex(text.slice(0, 1000), pattern);
  if (text.length < 1000) t.is(inspect(object, { depth: null, breakLength: Infinity }), text);
  else t.fail(`It took ${text.length} characters`);
}

async function channelPair(t) {
  const server = await channels.listen(SOFT);
  const pair = await Promise.all([
    channels.connect({ ...SOFT, port: server.port }),
    firstValueFrom(server.channels$),
  ]);
  server.close();
  t.teardown(() => pair.forEach((channel) => channel.abort()));
  return pair;
}

test('the objects of DAT', (t) => {
  const ia = openAdapter('soft');
  t.teardown(() => ia.close());
  const pz = ia.createProtectionZone();
  checkPrinted(t, ia, /^InterfaceAdapter { name: 'soft', isOpen: true }$/);
  checkPrinted(t, pz.createEndpoint(), /^Endpoint { state: 'unconnected', isOpen: true }$/);
  checkPrinted(
    t,
    pz.allocate(8).segment(0, 4),
    /region: LocalMemoryRegion { length: 8, access: \[], isOpen/,
  );
  checkPrinted(
    t,
    ia.listen(),
    /^ServicePoint { local: { address: '127.0.0.1', port: \d+ }, isOpen/,
  );
});

test('a channel server', async (t) => {
  const server = await channels.listen(SOFT);
  t.teardown(() => server.close());
  checkPrinted(t, server, /^ChannelServer { address: .*, port: \d+, isOpen: true }$/);
});

test('a channel', async (t) => {
  const [channel] = await channelPair(t);
  checkPrinted(t, channel, /^Channel { link: '\w+', local: .*, remote: .*, isOpen: true }$/);
  checkPrinted(t, channel.register(new Uint8Array(1)), /bytes: Uint8Array\(1\)/);
  checkPrinted(t, channel.expose(new Uint8Array(1)), /remote: RemoteSegment/);
});

test('printing a channel does not count as being told of its end', async (t) => {
  const [channel, peer] = await channelPair(t);
  await peer.close();
  await channel.session.finished.promise;
  checkPrinted(t, channel, /isOpen: false/);
  t.false(channel.trySend('late'));
});

test('the objects of rpc', async (t) => {
  const handle = rpc.expose(new Uint8Array(8));
  const server = await rpc.serve({ memory: () => handle }, SOFT);
  const client = await rpc.connect({ ...SOFT, port: server.port });
  const pool = await rpc.connectPool([{ port: server.port }], SOFT);
  t.teardown(() => Promise.all([client.close(), pool.close(), server.close()]));
  checkPrinted(t, await client.call('memory'), /^RemoteMemory { byteLength: 8/);
  checkPrinted(t, handle, /^MemoryHandle { byteLength: 8, access: \[ 'read' ] }$/);
  checkPrinted(t, server, new RegExp(`^Server { address: .*, port: ${server.port}, isOpen: true`));
  checkPrinted(t, client, /^Client { isConnected: true/);
  checkPrinted(t, pool, /^Pool { isConnected: true/);
});

test('the objects of mpi', async (t) => {
  const [world] = await jobFor(t, 1);
  const grid = await world.createGrid({ dimensions: 1 });
  const window = await grid.createWindow(Int32Array, 2);
  checkPrinted(t, world, /^World { rank: 0, size: 1, adapter: 'soft', isOpen: true }$/);
  checkPrinted(t, world.self, /^Communicator { rank: 0, size: 1, isOpen: true }$/);
  checkPrinted(t, grid, /^Grid { rank: 0, size: 1, dimensions: \[ 1 ], .* isOpen: true }$/);
  checkPrinted(t, window, /^Window { type: 'Int32Array', length: 2, isOpen: true }$/);
  await grid.close();
  for (const closed of [grid, window]) checkPrinted(t, closed, /isOpen: false }$/);
});

test('the ids of cm', async (t) => {
  for (const [portSpace, name] of Object.entries({ tcp: 'ConnectionId', udp: 'DatagramId' })) {
    const id = createId({ ...SOFT, portSpace });
    t.teardown(() => id.close());
    await id.listen({ host: '127.0.0.1' });
    checkPrinted(t, id, new RegExp(`^${name} { portSpace: '${portSpace}', state: 'listening'`));
  }
});

test('the objects of rds', async (t) => {
  const socket = createSocket({ ...SOFT, servicePort: 0 });
  t.teardown(() => socket.close());
  checkPrinted(t, socket, /^Socket { local: undefined, isOpen: true }$/);
  await socket.bind({ address: '127.0.0.1', port: 4000 });
  checkPrinted(t, socket, /^Socket { local: { address: '127.0.0.1', port: 4000 }/);
  checkPrinted(t, socket.register(new Uint8Array(8)), /^Region { cookie: \d+n, length: 8/);
});

test('the objects of mad', (t) => {
  const { device, port } = setUp(t);
  checkPrinted(t, device.serve({ managementClass: 9 }), /^MadService { isOpen: true }$/);
  checkPrinted(t, port, /^MadPort { number: 1, guid: '', lid: 1, state: 'active'/);
  checkPrinted(t, device, /^MadDevice { name: 'fake0', guid: '', ports: \[ MadPort {/);
});
