/** What two of our own peers do, and what happens to one that abuses the extension. */
import { spawn } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import test from 'ava';
import { firstValueFrom } from 'rxjs';
import { RemoteSegment } from 'udapl';
import { quickOrFull } from '../../../matrix.js';
import {
  acceptForeign,
  ALL_ACCESS,
  bytesOf,
  connectPair,
  openZone,
  regionOf,
  seeded,
  statusOf,
} from './fixtures.js';
import { Mpa, Op, status, tagged, untagged, words } from './foreign-peer.js';

const LONG_SIZES = quickOrFull([(1 << 20) + 1], [1 << 20, (3 << 20) + 1]);
const SIZES = [0, 1, 3, 512, 513, 8176, 8177, 64_744, 64_745, ...LONG_SIZES];
const SETTINGS = [{}, { crc: true }, { maxFrameSize: 4096 }, { extensions: false }];
/**
 * Far more than the socket buffers hold. The tests that use it are serial: on a loaded machine they
 * could block the thread for longer than another test's foreign peer may take over its handshake.
 */
const HUGE = quickOrFull(32 << 20, 64 << 20);

/**
 * Two reads, which no waiting send holds up. After the first, `endpoint` has all that its peer had
 * sent. After the second, the peer has any acknowledgement of that.
 */
async function roundTrip(endpoint, peer) {
  const remote = peer.zone.allocate(1, { access: ['remote-read'] }).remote();
  const sink = endpoint.zone.allocate(1);
  await endpoint.read(sink, remote);
  await endpoint.read(sink, remote);
}

for (const iwarp of SETTINGS) {
  test(`moves every size intact with ${JSON.stringify(iwarp)}`, async (t) => {
    const { client, server } = await connectPair(t, { adapter: { iwarp } });
    t.is(client.attributes.placesOnCompletion, iwarp.extensions !== false);
    t.is(client.attributes.sendWaitsForReceive, iwarp.extensions !== false);
    const [source, sink] = [0, 1].map(() => client.zone.allocate(SIZES.at(-1)));
    const target = server.zone.allocate(SIZES.at(-1), { access: ALL_ACCESS });
    const split = (region, size) =>
      [0, 1].map((i) => region.segment(i * (size >> 1), (size + i) >> 1));
    for (const size of SIZES) {
      source.bytes.set(randomBytes(size));
      const received = server.receive(split(target, size));
      await client.send(source.segment(0, size));
      t.is((await received).length, size);
      t.true(bytesOf(target, size).equals(bytesOf(source, size)));
      source.bytes.set(randomBytes(size));
      await client.write(split(source, size), target.remote());
      await client.read(split(sink, size), target.remote());
      t.true(bytesOf(sink, size).equals(bytesOf(source, size)));
    }
  });
}

for (const side of ['client', 'server']) {
  test(`with the extension off on the ${side}, a missing receive is fatal`, async (t) => {
    const plain = openZone(t, { iwarp: { extensions: false } }).createEndpoint();
    const { client, server } = await connectPair(t, { [side]: plain });
    t.like(client.attributes, { placesOnCompletion: false, immediateData: false });
    for (const { attributes } of [client, server]) t.false(attributes.sendWaitsForReceive);
    t.is(await statusOf(client.send(client.zone.allocate(8))), 'success');
    t.deepEqual(await Promise.all([client.closed, server.closed]), ['broken', 'broken']);
  });
}

for (const size of [8, 100_000]) {
  test(`a send of ${size} bytes waits for its receive, and blocks no response`, async (t) => {
    const { client, server } = await connectPair(t);
    const ours = regionOf(client.zone, Buffer.alloc(size, 1), { access: ALL_ACCESS });
    const theirs = server.zone.allocate(size, { access: ALL_ACCESS });
    const requests = [client.send(ours), client.write(ours, theirs.remote())];
    await server.read(server.zone.allocate(size), ours.remote());
    await roundTrip(server, client);
    t.is(client.status().requests, 2);
    t.is(theirs.bytes[0], 0);
    t.is((await server.receive(server.zone.allocate(size))).length, size);
    await Promise.all(requests);
    t.is(theirs.bytes.at(-1), 1);
  });
}

for (const shared of [false, true]) {
  test(`messages of any size outrun one ${shared ? 'shared' : 'own'} receive`, async (t) => {
    const zone = openZone(t);
    const receives = zone.adapter.createEventDispatcher({ streams: ['dto'] });
    const sharedQueue = shared ? zone.createSharedReceiveQueue() : undefined;
    const server = zone.createEndpoint({ receives, sharedQueue });
    const { client } = await connectPair(t, { server, adapter: { iwarp: { maxFrameSize: 3000 } } });
    const data = randomBytes(400_000);
    const source = regionOf(client.zone, data);
    const sink = zone.allocate(data.length);
    const next = seeded(1);
    const sizes = Array.from({ length: quickOrFull(200, 600) }, (_, i) =>
      next([9, 5000, 30_000, 399_000][i % 50 ? next(3) : 3]),
    );
    const sends = sizes.map((size, index) => client.send(source.segment(index, size)));
    for (const [index, size] of sizes.entries()) {
      if (index % 100 === 0) await roundTrip(server, client);
      (sharedQueue ?? server).postReceive(sink);
      const { length } = await receives.wait();
      t.true(bytesOf(sink, length).equals(data.subarray(index, index + size)));
    }
    await Promise.all(sends);
  });
}

test('a long write that ends out of bounds fails alone and changes no byte', async (t) => {
  const { client, server } = await connectPair(t);
  const size = 8 << 20;
  const source = regionOf(client.zone, Buffer.alloc(size + 1, 1));
  const sink = client.zone.allocate(size);
  const target = server.zone.allocate(size, { access: ALL_ACCESS });
  const other = regionOf(server.zone, Buffer.alloc(size, 2), { access: ALL_ACCESS });
  const { address, key } = target.remote();
  const statuses = await Promise.all(
    [
      client.read(sink, other.remote()),
      client.write(source, RemoteSegment.from({ address, key, length: size + 1 })),
      client.write(source.segment(0, 1), target.remote()),
    ].map(statusOf),
  );
  t.deepEqual(statuses, ['success', 'remote-access', 'flushed']);
  t.false(target.bytes.includes(1) || sink.bytes.includes(0));
});

for (const posted of ['before', 'after']) {
  test(`a receive that is too short, posted ${posted} the send, fails both`, async (t) => {
    const { client, server } = await connectPair(t);
    const send = () => statusOf(client.send(client.zone.allocate(9)));
    const receive = () => statusOf(server.receive(server.zone.allocate(8)));
    const [first, second] = posted === 'before' ? [receive, send] : [send, receive];
    const statuses = await Promise.all([first(), roundTrip(server, client).then(second)]);
    t.deepEqual(statuses.sort(), ['local-length', 'remote-responder']);
  });
}

test.serial('a read of a region that closes meanwhile fails as remote-access', async (t) => {
  const { client, server } = await connectPair(t);
  const sink = client.zone.allocate(HUGE);
  const source = regionOf(server.zone, Buffer.alloc(sink.length, 1), { access: ALL_ACCESS });
  const read = statusOf(client.read(sink, source.remote()));
  while (sink.bytes[0] === 0) client.zone.adapter.progress();
  source.close();
  t.is(await read, 'remote-access');
});

test('an abrupt close sends its delayed acknowledgements, and is a disconnect', async (t) => {
  const { client, server } = await connectPair(t);
  const received = server.receive(server.zone.allocate(8));
  const sent = statusOf(client.send(client.zone.allocate(8)));
  await received;
  server.zone.adapter.close();
  t.is(await sent, 'success');
  t.is(await client.closed, 'disconnected');
});

test.serial('a close in the middle of a long write is a disconnect', async (t) => {
  const { client, server } = await connectPair(t);
  const source = client.zone.allocate(HUGE);
  const target = server.zone.allocate(source.length, { access: ALL_ACCESS });
  const written = statusOf(client.write(source, target.remote()));
  client.zone.adapter.close();
  t.is(await written, 'flushed');
  t.is(await server.closed, 'disconnected');
});

/** Accepts a connection from another process, which then runs `script`. */
async function acceptProcess(t, script) {
  const zone = openZone(t);
  const point = zone.adapter.listen();
  const program = `
    import { openAdapter } from 'udapl';
    const zone = openAdapter('soft', { links: ['tcp'] }).createProtectionZone();
    const endpoint = zone.createEndpoint();
    await endpoint.connect({ port: ${point.port} });
    ${script}`;
  const child = spawn(process.execPath, ['--input-type=module', '-e', program], {
    stdio: 'inherit',
  });
  t.teardown(() => child.kill('SIGKILL'));
  const endpoint = zone.createEndpoint();
  await (await firstValueFrom(point.requests$)).accept(endpoint);
  return { endpoint, child };
}

test('a killed peer is a broken connection', async (t) => {
  const { endpoint, child } = await acceptProcess(t, 'await endpoint.closed;');
  child.kill('SIGKILL');
  t.is(await endpoint.closed, 'broken');
});

test('a peer that exits on taking a message still acknowledges it', async (t) => {
  const script = 'await endpoint.receive(zone.allocate(8)); process.exit();';
  const { endpoint } = await acceptProcess(t, script);
  t.is(await statusOf(endpoint.send(endpoint.zone.allocate(8))), 'success');
});

// Later versions of Node cannot detach a registered buffer.
function detach(buffer) {
  try {
    structuredClone(buffer, { transfer: [buffer] });
    if (buffer.byteLength === 0) return true;
    new ReadableStream({
      type: 'bytes',
      start: (stream) => stream.enqueue(new Uint8Array(buffer)),
    });
  } catch {
    // It is protected.
  }
  return buffer.byteLength === 0;
}

for (const side of ['source', 'target']) {
  test.serial(`a ${side} detached in the middle of a write is not touched again`, async (t) => {
    const { client, server } = await connectPair(t);
    const memory = { source: new Uint8Array(HUGE).fill(1), target: new Uint8Array(HUGE) };
    const target = server.zone.register(memory.target, { access: ALL_ACCESS });
    const written = statusOf(client.write(client.zone.register(memory.source), target.remote()));
    while (memory.target[0] === 0) client.zone.adapter.progress();
    const failure = side === 'source' ? 'local-protection' : 'remote-access';
    const expected = detach(memory[side].buffer) ? failure : 'success';
    t.log(expected);
    t.is(await written, expected);
  });
}

test('a reply carries the acknowledgement and the credit, so nothing else is sent', async (t) => {
  const zone = openZone(t, { progress: 'busy' });
  const endpoint = zone.createEndpoint();
  const region = zone.allocate(4);
  const receive = () => statusOf(endpoint.receive(region));
  const { peer, reply } = await acceptForeign(t, endpoint, { flags: Mpa.offer });
  t.is(reply.flags, Mpa.enhanced | Mpa.agree);
  let received = receive();
  peer.send(status({ credit: 9 }));
  await peer.takeFrame();
  for (let msn = 1; msn <= 5; msn++) {
    peer.send(untagged(Op.send, words(msn), { msn }));
    await received;
    received = receive();
    void statusOf(endpoint.send(region));
    t.deepEqual((await peer.takeFrame()).payload, words(1 << 24, msn, msn + 1, 0));
    t.like(await peer.takeFrame(), { opcode: Op.send, msn });
  }
});

const extent = (rest, payload) => untagged(Op.extent, words(rest, payload), { queue: 4 });
const atomic = ({ key, address }, mask) =>
  untagged(Op.atomic, words(0, 1, key, address, 1n, mask, 0n, -1n), { queue: 1 });

const ABUSES = {
  'a later version': [() => [status({ version: 2 })], /version 2/],
  'an acknowledgement of nothing': [() => [status({ placed: 1 })], /acknowledgement/],
  'an acknowledgement that goes back': [() => [status({ placed: -1 })], /acknowledgement/],
  'too much credit': [() => [status({ credit: 1 << 20 })], /impossible credit/],
  'credit taken back': [() => [status({ credit: 2 }), status({ credit: 1 })], /impossible credit/],
  'a request for too much credit': [() => [status({ flags: 2, subject: 2 })], /cannot need/],
  'more unexpected messages than the buffer holds': [
    () =>
      Array.from({ length: 513 }, (_, index) => untagged(Op.send, undefined, { msn: index + 1 })),
    /no receive/,
  ],
  'an Extent that is too long': [() => [extent(1 << 30, 1 << 30)], /Extent/],
  'an Extent with no data': [() => [extent(8, 8), status()], /Extent/],
  'an Extent out of bounds': [(remote) => [extent(65, 8), tagged(Op.write, remote)], /bounds/],
  'a misaligned atomic': [(remote) => [atomic(remote.slice(1), 0n)], /a misaligned atomic/],
  'a masked atomic': [(remote) => [atomic(remote, 1n)], /a masked or unknown atomic/],
  'a response to no atomic': [
    () => [untagged(Op.atomicResponse, words(0, 0n), { queue: 3 })],
    /no atomic/,
  ],
};
for (const [name, [make, message]] of Object.entries(ABUSES)) {
  test(`${name} breaks the connection with a reason`, async (t) => {
    const zone = openZone(t);
    const endpoint = zone.createEndpoint();
    const region = zone.allocate(64, { access: ALL_ACCESS });
    const { peer } = await acceptForeign(t, endpoint, { flags: Mpa.offer });
    peer.send(...make(region.remote()));
    t.is(await endpoint.closed, 'broken');
    t.regex(endpoint.error.message, message);
    t.deepEqual(bytesOf(region), Buffer.alloc(64));
  });
}
