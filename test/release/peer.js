/**
 * One end of a connection, on either build. It may use only the released API.
 * Usage, by `fork`: peer.js PACKAGE_ROOT PROTOCOL [SERVER_ADDRESS_AS_JSON]
 *
 * Once connected, both ends take the same steps, so every operation goes both ways. A server
 * first sends its address to the parent. Each end then sends a report, and closes when the parent
 * disconnects. Wrong bytes end the process with an error.
 */
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { createRequire } from 'node:module';
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { firstValueFrom } from 'rxjs';
import { pattern, range } from '../helpers.js';

const MIB = 1 << 20;
/** The lengths of enough small messages to wrap every ring, and to use up every kind of credit. */
const BURST = range(3000).map((index) => (index * 37) % 300);

const [packageRoot, protocol, serverJson] = process.argv.slice(2);
const server = serverJson && JSON.parse(serverJson);
const resolve = createRequire(join(packageRoot, 'package.json')).resolve;
const load = (specifier) => import(pathToFileURL(resolve(specifier)));

/** Each message has its own bytes, which also differ between the two directions. */
const [ownSeed, peerSeed] = server ? [0, 100] : [100, 0];
let sentCount = 0;
let checkedCount = 0;

const nextBytes = (length) => pattern(length, ownSeed + sentCount++);

function checkNext(actual, length, what) {
  const expected = pattern(length, peerSeed + checkedCount++);
  assert(Buffer.compare(actual, expected) === 0, `Wrong bytes in ${what} of ${length} bytes`);
}

async function byEndpoint() {
  const { openAdapter, RemoteSegment } = await load('udapl');
  const sizes = [1, 32, 33, 4096, 70_001, 3 * MIB + 1];
  const adapter = openAdapter('soft');
  const zone = adapter.createProtectionZone();
  const endpoint = zone.createEndpoint();
  const greeting = { privateData: nextBytes(40) };
  let peerGreeting;
  if (server) peerGreeting = await endpoint.connect({ ...server, ...greeting });
  else {
    const listener = adapter.listen();
    process.send({ host: listener.address, port: listener.port });
    peerGreeting = await firstValueFrom(listener.requests$);
    await peerGreeting.accept(endpoint, greeting);
  }
  checkNext(peerGreeting.privateData, 40, 'private data');

  const exchange = async (source, sink) =>
    (await Promise.all([endpoint.receive(sink), endpoint.send(source)]))[0];
  const barrier = () => exchange([], []);

  // The shared-memory link reaches these two kinds of memory in different ways.
  const allocated = (size, options) => zone.allocate(size, options);
  const registered = (size, options) => zone.register(new Uint8Array(size), options);
  for (const createRegion of [allocated, registered]) {
    const source = createRegion(sizes.at(-1));
    const sink = createRegion(sizes.at(-1));
    const target = createRegion(sizes.at(-1), { access: ['remote-read', 'remote-write'] });
    const filled = (region, size) => {
      region.bytes.set(nextBytes(size));
      return region.segment(0, size);
    };
    await exchange(zone.register(target.remote().encode()), sink);
    const remote = RemoteSegment.decode(sink.bytes.slice(0, 16));

    for (const size of [...sizes, ...BURST.slice(0, 500)]) {
      const { length } = await exchange(filled(source, size), sink);
      checkNext(sink.bytes.subarray(0, length), size, 'a send');
    }
    for (const size of sizes) {
      await endpoint.write(filled(source, size), remote.slice(0, size));
      await barrier();
      checkNext(target.bytes.subarray(0, size), size, 'an RDMA write');

      filled(target, size);
      await barrier();
      await endpoint.read(sink.segment(0, size), remote.slice(0, size));
      checkNext(sink.bytes.subarray(0, size), size, 'an RDMA read');
      await barrier();
    }
  }
  const { link } = endpoint;
  assert.equal(await (server ? endpoint.disconnect() : endpoint.closed), 'disconnected');
  return { link, close: () => adapter.close() };
}

async function byChannel() {
  const { connect, listen } = await load('udapl/channel');
  // Up to 16,448 bytes are eager. The last is longer than the default window.
  const sizes = [...BURST, 16_448, 16_449, MIB + 1, 0, 9 * MIB];
  const options = { adapter: 'soft', token: 'a shared secret' };
  let channel;
  if (server) channel = await connect({ ...server, ...options });
  else {
    const listener = await listen(options);
    process.send({ host: listener.address, port: listener.port });
    channel = await firstValueFrom(listener.channels$);
    listener.close();
  }

  // The peer reads a large message in place if it is registered, and otherwise from a copy.
  const registered = channel.allocate(2 * MIB);
  async function sendAll() {
    await Promise.all(sizes.map((size) => channel.send(nextBytes(size))));
    registered.bytes.set(nextBytes(2 * MIB));
    await channel.send(registered.bytes);
    await channel.end();
  }
  async function receiveAll() {
    const expected = [...sizes, 2 * MIB];
    for await (const { data } of channel) checkNext(data, expected.shift(), 'a message');
    assert.deepEqual(expected, []);
  }
  await Promise.all([sendAll(), receiveAll()]);
  return {
    link: channel.link,
    async close() {
      if (server) await channel.close();
      assert.equal(await channel.closed, 'disconnected');
    },
  };
}

async function byRds() {
  const { createSocket, info } = await load('udapl/rds');
  // A fragment holds 4096 bytes.
  const sizes = [...BURST, 4096, 4097, 100_000, MIB];
  const socket = createSocket({ adapter: 'soft', servicePort: 0 });
  const address = await socket.bind({ address: '127.0.0.1' });
  if (server) await socket.send('hello', server);
  else process.send(address);
  const peer = server ?? (await socket.receive());

  async function sendAll() {
    for (const size of sizes) await socket.send(nextBytes(size), peer);
  }
  async function receiveAll() {
    for (const size of sizes) checkNext((await socket.receive()).data, size, 'a datagram');
  }
  await Promise.all([sendAll(), receiveAll()]);

  const memory = nextBytes(70_001);
  const region = socket.register(memory, { access: ['remote-read', 'remote-write'] });
  await socket.send('region', peer, { cookie: region.cookie });
  const { cookie } = await socket.receive();
  const sink = new Uint8Array(memory.length);
  await socket.read(sink, peer, { cookie });
  checkNext(sink, memory.length, 'an RDMA read');
  await socket.write(nextBytes(memory.length), peer, { cookie, message: 'written' });
  await socket.receive();
  checkNext(memory, memory.length, 'an RDMA write');
  await socket.flush();

  // RDS would hide a connection that broke on a misunderstanding, by making another.
  const { connections, counters } = info();
  assert.equal(counters.disconnects, 0);
  return { link: connections[0].link, close: () => socket.close() };
}

const { link, close } = await { endpoint: byEndpoint, channel: byChannel, rds: byRds }[protocol]();
process.send({ library: resolve('udapl'), link, sentCount, checkedCount });
await once(process, 'disconnect');
await close();
// Release 0.1.0 can abort in koffi if a descriptor is ready while Node tears down, which this skips.
if (process.env.PEER_BUILD === 'released') process.exit();
