/** Standard iWARP with a peer that is not this package. */
import { randomBytes } from 'node:crypto';
import { readdirSync } from 'node:fs';
import test from 'ava';
import { RemoteSegment } from 'udapl';
import { setSocketOption, SOL_SOCKET } from '../../../../dist/ffi/libc/socket-options.js';
import { localAddressOf, remoteAddressOf } from '../../../../dist/ffi/libc/socket.js';
import { crc32c } from '../../../../dist/provider/soft/iwarp/crc32c.js';
import { until } from '../../../helpers.js';
import {
  acceptForeign,
  ALL_ACCESS,
  bytesOf,
  connectForeign,
  foreignRoundTrip,
  openZone,
  READY_BY_WRITE,
  regionOf,
  seeded,
  statusOf,
} from './fixtures.js';
import {
  bitwiseCrc32c,
  ForeignPeer,
  hex,
  Mpa,
  mpaFrame,
  Op,
  readRequest,
  Ready,
  status,
  tagged,
  untagged,
  words,
} from './foreign-peer.js';

const ANYWHERE = RemoteSegment.from({
  address: 0xfedc_ba98_7654_3210n,
  length: 1e6,
  key: 0xc0ffee01,
});

for (const revision of [1, 2]) {
  for (const crc of [false, true]) {
    test(`revision ${revision}, CRC ${crc}: serves a stream cut anywhere`, async (t) => {
      const zone = openZone(t, { iwarp: { maxFrameSize: 1000 } });
      const endpoint = zone.createEndpoint();
      const [inbox, target] = [0, 1].map(() => zone.allocate(3001, { access: ALL_ACCESS }));
      const received = endpoint.receive([inbox.segment(0, 7), inbox.segment(7)]);
      const request = { revision, flags: crc ? Mpa.crc : 0, privateData: Buffer.from('hi\0') };
      const { peer, reply, incoming } = await acceptForeign(t, endpoint, request);
      t.deepEqual(Buffer.from(incoming.privateData), request.privateData);
      t.like(reply, { revision, flags: request.flags | (revision === 2 ? Mpa.enhanced : 0) });
      t.deepEqual(reply.privateData, Buffer.from('welcome'));

      const message = randomBytes(1203);
      const data = randomBytes(3001);
      const remote = target.remote();
      const stream = Buffer.concat([
        untagged(Op.send, message.subarray(0, 601), { last: false }),
        tagged(Op.write, remote, data.subarray(0, 2), { last: false }),
        untagged(Op.send, message.subarray(601), { offset: 601 }),
        tagged(Op.write, remote.slice(2), data.subarray(2)),
        readRequest(remote, 1, { key: 9, address: 0xffff_fff0n }),
      ]);
      const next = seeded(revision + (crc ? 2 : 0));
      await peer.trickle(stream, () => 1 + next(next(4) === 0 ? 40 : 3));

      t.is((await received).length, message.length);
      t.deepEqual(bytesOf(inbox, message.length), message);
      const response = await peer.takeMessage();
      t.like(response, { opcode: Op.response, key: 9 });
      t.deepEqual(response.payload, data);
      t.deepEqual(
        response.frames.map(({ address }) => address - 0xffff_fff0n),
        [0n, 1000n, 2000n, 3000n],
      );
      t.is(
        response.frames.every(({ crcIsGood }) => crcIsGood),
        crc,
      );
      peer.socket.end();
      t.is(await endpoint.closed, 'disconnected');
    });
  }

  test(`revision ${revision}: sends, writes and reads as the initiator`, async (t) => {
    const zone = openZone(t);
    const endpoint = zone.createEndpoint();
    const data = randomBytes(200_001);
    const source = regionOf(zone, data);
    const sink = zone.allocate(5);
    const received = endpoint.receive(sink);
    // Like siw, this peer copies the request's flags, and speaks at once.
    const reply = { revision, flags: Mpa.offer };
    const { peer } = await connectForeign(t, endpoint, reply, untagged(Op.send, words(1)));
    t.like(endpoint.attributes, { placesOnCompletion: false, atomics: false });
    t.is((await received).length, 4);

    const remote = ANYWHERE;
    await Promise.all([endpoint.send(source), endpoint.write(source, remote)]);
    const send = await peer.takeMessage();
    t.like(send, { opcode: Op.send, msn: 1, offset: 0 });
    t.true(send.payload.equals(data));
    const write = await peer.takeMessage();
    t.like(write, { opcode: Op.write, key: remote.key, address: remote.address });
    t.true(write.payload.equals(data));

    const read = endpoint.read(sink, remote);
    const { payload } = await peer.takeFrame();
    t.deepEqual(payload.subarray(12), words(5, remote.key, remote.address));
    const sinkName = { key: payload.readUInt32BE(0), address: payload.readBigUInt64BE(4) };
    peer.send(tagged(Op.response, sinkName, Buffer.from('fresh')));
    await read;
    t.is(bytesOf(sink).toString(), 'fresh');
  });
}

test('a responder is silent until it has heard from the initiator', async (t) => {
  const zone = openZone(t);
  const endpoint = zone.createEndpoint();
  const { peer } = await acceptForeign(t, endpoint);
  const sent = endpoint.send(regionOf(zone, Buffer.from('first')));
  await foreignRoundTrip(t, zone);
  t.is(peer.unread, 0);
  peer.send(READY_BY_WRITE);
  await sent;
  t.is((await peer.takeFrame()).payload.toString(), 'first');
});

const SIGNALS = {
  write: [READY_BY_WRITE, 1],
  read: [readRequest({ key: 1, address: 0, length: 0 }), 1],
  send: [untagged(Op.send), 2],
};
for (const [name, [signal, msn]] of Object.entries(SIGNALS)) {
  test(`takes a ready signal by ${name}, which uses up no receive`, async (t) => {
    const zone = openZone(t);
    const endpoint = zone.createEndpoint({ maxReadsIn: 4 });
    const received = endpoint.receive(zone.allocate(8));
    const ready = Ready.peerToPeer + Ready[name];
    const { peer, reply, established } = await acceptForeign(t, endpoint, { ready, readsIn: 2 });
    t.is(reply.words, ready + (4 << 16) + 2);
    t.is(endpoint.state, 'completion-pending');
    peer.send(signal, untagged(Op.send, words(1), { msn }));
    await established;
    t.is((await received).length, 4);
  });
}

test('a bad frame right behind the ready signal breaks an established connection', async (t) => {
  const zone = openZone(t);
  const endpoint = zone.createEndpoint();
  const received = statusOf(endpoint.receive(zone.allocate(1)));
  const ready = Ready.peerToPeer + Ready.write;
  const { peer, established } = await acceptForeign(t, endpoint, { ready });
  peer.send(READY_BY_WRITE, untagged(Op.send, words(1)));
  await established;
  t.is(await received, 'local-length');
  t.is(await endpoint.closed, 'broken');
});

test('sends a ready signal by read if the responder picks that', async (t) => {
  const zone = openZone(t);
  const endpoint = zone.createEndpoint();
  const { peer } = await connectForeign(t, endpoint, { ready: Ready.peerToPeer + Ready.read });
  const sink = zone.allocate(4);
  const read = endpoint.read(sink, ANYWHERE);
  t.like(await peer.takeFrame(), { opcode: Op.read, msn: 1 });
  t.like(await peer.takeFrame(), { opcode: Op.read, msn: 2 });
  const name = { key: 1, address: 0 };
  peer.send(tagged(Op.response, name), tagged(Op.response, name, words(7)));
  await read;
  t.deepEqual(bytesOf(sink), words(7));
});

test('keeps to the read depth of the peer', async (t) => {
  const zone = openZone(t);
  const endpoint = zone.createEndpoint();
  const { peer } = await connectForeign(t, endpoint, { readsIn: 1 });
  const sink = zone.allocate(4);
  const reads = [0, 1].map(() => endpoint.read(sink, ANYWHERE));
  for (const [index, read] of reads.entries()) {
    t.like(await peer.takeFrame(), { opcode: Op.read, msn: index + 1 });
    // A second Read Request would arrive before the response to this one.
    peer.send(readRequest({ key: 1, address: 0, length: 0 }, index + 1));
    t.like(await peer.takeFrame(), { opcode: Op.response });
    peer.send(tagged(Op.response, { key: 1, address: 0 }, words(7)));
    await read;
  }
});

const eight = Buffer.alloc(8, 0xee);
const spoiled = (bytes) => bytes.fill(bytes.at(-1) ^ 1, bytes.length - 1);
const at = ({ key }, address) => ({ key, address });

/** What the peer sends, given two regions of 64 bytes, and the Terminate that it must draw. */
const BAD_FRAMES = {
  'a bad CRC': [({ open }) => spoiled(tagged(Op.write, open, eight)), '2002'],
  'a bad DDP version': [() => untagged(Op.send, eight, { ddp: 0x42 }), '1206'],
  'a bad RDMAP version': [() => untagged(Op.send, eight, { rdmap: 0x83 }), '0205'],
  'a length shorter than its header': [() => untagged(Op.send).fill(0, 0, 2), '02ff'],
  'an unknown opcode': [() => untagged(12), '0206'],
  'immediate data': [() => untagged(Op.immediate, eight), '0206'],
  'a Status': [() => status(), '0206'],
  'a tagged send': [({ open }) => tagged(Op.send, open, eight), '0206'],
  'a response to no read': [({ open }) => tagged(Op.response, open, eight), '0206'],
  'a wrong queue': [() => untagged(Op.send, eight, { queue: 1 }), '1201'],
  'a wrong MSN': [() => untagged(Op.send, eight, { msn: 2 }), '1203'],
  'a wrong offset': [() => untagged(Op.send, eight, { offset: 60 }), '1204'],
  'a send too long': [() => untagged(Op.send, Buffer.alloc(65, 1)), '1205'],
  'a send with no receive': [
    () => Buffer.concat([untagged(Op.send), untagged(Op.send, eight, { msn: 2 })]),
    '1202',
  ],
  "invalidating a region's key": [
    ({ open }) => untagged(Op.sendInvalidate, eight, { key: open.key }),
    '0109',
  ],
  'a write with a bad key': [
    ({ open }) => tagged(Op.write, at({ key: 0 }, open.address), eight),
    '1100',
  ],
  'a write past the end': [({ open }) => tagged(Op.write, open.slice(57), eight), '1101'],
  'a write before the start': [
    ({ open }) => tagged(Op.write, at(open, open.address - 1n), eight),
    '1101',
  ],
  'a write that wraps': [({ open }) => tagged(Op.write, at(open, -4n), eight), '1101'],
  'a write without the right': [({ shut }) => tagged(Op.write, shut, eight), '0102'],
  'a read with a bad key': [() => readRequest({ key: 0, address: 0, length: 1 }), '0100'],
  'a read past the end': [
    ({ open }) => readRequest({ ...at(open, open.address), length: 65 }),
    '0101',
  ],
  'a read of 4 GiB': [({ open }) => readRequest({ ...at(open, open.address), length: -1 }), '0101'],
  'a read without the right': [({ shut }) => readRequest(shut), '0102'],
  'a short read request': [() => untagged(Op.read, eight, { queue: 1 }), '02ff'],
  'too many reads': [
    ({ open }) => Buffer.concat(Array.from({ length: 129 }, (_, i) => readRequest(open, i + 1))),
    '0207',
  ],
};
for (const [name, [make, code]] of Object.entries(BAD_FRAMES)) {
  test(`${name} draws Terminate ${code} and changes no byte`, async (t) => {
    const zone = openZone(t);
    const endpoint = zone.createEndpoint();
    const open = zone.allocate(64, { access: ALL_ACCESS });
    const shut = zone.allocate(64, { access: ['remote-atomic'] });
    void statusOf(endpoint.receive(shut));
    const { peer } = await acceptForeign(t, endpoint, { flags: Mpa.crc });
    peer.send(make({ open: open.remote(), shut: shut.remote() }));
    t.is(await peer.takeTerminate(), code);
    t.is(await endpoint.closed, 'broken');
    t.regex(endpoint.error.message, /the peer sent|was longer/);
    t.deepEqual(Buffer.concat([open.bytes, shut.bytes]), Buffer.alloc(128));
    await peer.closed;
  });
}

test('a Terminate quotes the header at fault', async (t) => {
  const { peer } = await acceptForeign(t, openZone(t).createEndpoint());
  const frame = untagged(Op.send, eight);
  peer.send(frame);
  const { payload } = await peer.takeFrame();
  t.deepEqual(payload, Buffer.concat([hex('1202c000'), frame.subarray(0, 20)]));
});

test('a response that is too long fails its read, and is not placed', async (t) => {
  const zone = openZone(t);
  const endpoint = zone.createEndpoint();
  const { peer } = await connectForeign(t, endpoint);
  const sink = zone.allocate(8);
  const read = statusOf(endpoint.read(sink.segment(0, 4), ANYWHERE));
  await peer.takeFrame();
  peer.send(tagged(Op.response, { key: 1, address: 0 }, eight));
  t.is(await read, 'bad-response');
  t.deepEqual(bytesOf(sink), Buffer.alloc(8));
});

for (const [form, control] of Object.entries({ standard: '1202c000', "siw's": '21020300' })) {
  test(`explains a Terminate in the ${form} form, and does not answer it`, async (t) => {
    const endpoint = openZone(t).createEndpoint();
    const { peer } = await connectForeign(t, endpoint);
    peer.send(untagged(Op.terminate, hex(control), { queue: 2 }));
    t.is(await endpoint.closed, 'broken');
    t.regex(endpoint.error.message, new RegExp(`no receive.*${control}`));
    await peer.closed;
    t.is(peer.unread, 0);
  });
}

test('a close in the middle of a frame, and a reset, are broken connections', async (t) => {
  const zone = openZone(t);
  const ways = [(socket) => socket.end(eight), (socket) => socket.resetAndDestroy()];
  for (const leave of ways) {
    const endpoint = zone.createEndpoint();
    leave((await connectForeign(t, endpoint)).peer.socket);
    t.is(await endpoint.closed, 'broken');
  }
});

test('a graceful disconnect delivers what the peer sent before it saw the close', async (t) => {
  const zone = openZone(t);
  const endpoint = zone.createEndpoint();
  const received = statusOf(endpoint.receive(zone.allocate(8)));
  const { peer } = await connectForeign(t, endpoint);
  peer.socket.on('end', () => peer.send(untagged(Op.send, eight)));
  t.is(await endpoint.disconnect(), 'disconnected');
  t.is(await received, 'success');
});

test('closing the adapter loses nothing that has completed, even with unread input', async (t) => {
  const zone = openZone(t);
  const endpoint = zone.createEndpoint();
  const { peer } = await connectForeign(t, endpoint);
  peer.socket.pause();
  const data = randomBytes(1 << 19);
  await endpoint.send(regionOf(zone, data));
  zone.adapter.close();
  peer.send(READY_BY_WRITE);
  await foreignRoundTrip(t, openZone(t));
  peer.socket.resume();
  t.true((await peer.takeMessage()).payload.equals(data));
  await peer.closed;
});

test('a region closed in the middle of a frame gets no further byte', async (t) => {
  const zone = openZone(t);
  const endpoint = zone.createEndpoint();
  const memory = new Uint8Array(2000);
  const region = zone.register(memory, { access: ALL_ACCESS });
  const { peer } = await acceptForeign(t, endpoint);
  const frame = tagged(Op.write, region.remote(), Buffer.alloc(2000, 1));
  peer.send(frame.subarray(0, 1016));
  await until(() => memory[999] !== 0);
  region.close();
  peer.send(frame.subarray(1016));
  t.is(await peer.takeTerminate(), '1100');
  t.is(memory.indexOf(0), 1000);
  t.is(memory.lastIndexOf(1), 999);
});

test('a region closed in the middle of a response is not read again', async (t) => {
  const zone = openZone(t);
  const endpoint = zone.createEndpoint();
  const memory = new Uint8Array(32 << 20);
  const region = zone.register(memory, { access: ALL_ACCESS });
  const { peer } = await acceptForeign(t, endpoint);
  peer.send(readRequest(region.remote()));
  await peer.takeFrame();
  region.close();
  memory.fill(1);
  let frame;
  while ((frame = await peer.takeFrame()).opcode === Op.response) {
    t.false(frame.last || frame.payload.includes(1));
  }
  t.is(frame.payload.toString('hex', 0, 2), '0100');
});

function setSendBuffer({ local, remote }, size) {
  const SO_SNDBUF = 7;
  const carries = (socket) => {
    try {
      const ports = [localAddressOf(socket).port, remoteAddressOf(socket).port];
      return ports[0] === local.port && ports[1] === remote.port;
    } catch {
      return false;
    }
  };
  const socket = readdirSync('/proc/self/fd').map(Number).find(carries);
  setSocketOption(socket, SOL_SOCKET, SO_SNDBUF, size);
}

test('a response framed just before a fenced unbind is not read after it', async (t) => {
  const zone = openZone(t);
  const endpoint = zone.createEndpoint();
  const region = zone.allocate(512 << 10);
  const window = zone.createRemoteRegion();
  const { peer } = await acceptForeign(t, endpoint);
  peer.send(READY_BY_WRITE);
  const remote = await window.bind(endpoint, region, { access: ['remote-read'] });
  const read = endpoint.read(zone.allocate(8), ANYWHERE);
  const unbound = window.unbind(endpoint, { fence: true });
  await peer.takeFrame();
  // Requests and responses take turns, and this makes the next turn a response's.
  peer.send(readRequest(remote.slice(0, 8)));
  await peer.takeMessage();

  setSendBuffer(endpoint, 4096);
  peer.send(readRequest(remote, 2), tagged(Op.response, { key: 1, address: 0 }, Buffer.alloc(8)));
  await Promise.all([read, unbound]);
  region.bytes.fill(1);
  setSendBuffer(endpoint, 1 << 20);
  const { payload } = await peer.takeMessage();
  t.deepEqual([payload.length, payload.indexOf(1)], [region.length, -1]);
});

test('markers are refused in either role', async (t) => {
  const zone = openZone(t);
  const peer = await ForeignPeer.connect(t, zone.adapter.listen().port);
  peer.send(mpaFrame('Req', { flags: Mpa.markers }));
  t.is((await peer.takeMpa()).flags & Mpa.rejected, Mpa.rejected);
  const attempt = connectForeign(t, zone.createEndpoint(), { flags: Mpa.markers });
  await t.throwsAsync(attempt, { message: /markers/ });
});

test('a reject is told apart from a stranger, and carries its data', async (t) => {
  const zone = openZone(t);
  const reply = { flags: Mpa.rejected, privateData: Buffer.from('no') };
  const error = await t.throwsAsync(connectForeign(t, zone.createEndpoint(), reply));
  t.is(error.reason, 'peer-rejected');
  t.is(Buffer.from(error.privateData).toString(), 'no');

  const { port, peer } = await ForeignPeer.listen(t);
  const attempt = t.throwsAsync(zone.createEndpoint().connect({ port }));
  (await peer).send(Buffer.from('SSH-2.0\r\n'));
  t.is((await attempt).reason, 'non-peer-rejected');
  t.regex((await attempt).message, /does not speak iWARP/);
});

const sum = (bytes, start, end) =>
  crc32c(new DataView(bytes.buffer, bytes.byteOffset, bytes.length), start, end) >>> 0;

test('CRC32c returns the check value', (t) => {
  t.is(sum(Buffer.from('123456789'), 0, 9), 0xe3069283);
});

test('CRC32c agrees with a bitwise one at every length and alignment', (t) => {
  const bytes = randomBytes(80);
  for (let start = 0; start < 8; start++) {
    for (let end = start; end <= bytes.length; end++) {
      t.is(sum(bytes, start, end), bitwiseCrc32c(bytes.subarray(start, end)));
    }
  }
});

test('the ready signal and a first send are the bytes that siw accepts', async (t) => {
  const zone = openZone(t);
  const endpoint = zone.createEndpoint();
  const reply = { flags: Mpa.crc, ready: Ready.peerToPeer + Ready.write };
  const { peer } = await connectForeign(t, endpoint, reply);
  await endpoint.send(regionOf(zone, Buffer.from('hi')));
  t.deepEqual((await peer.takeFrame()).bytes, hex('000ec140 00000001 00000000 00000000 ebd34c5f'));
  t.deepEqual(
    (await peer.takeFrame()).bytes,
    hex('00144143 00000000 00000000 00000001 00000000 68690000 0b3ab392'),
  );
});

test('a request asks for revision 2, peer to peer, and offers the extension', async (t) => {
  const endpoint = openZone(t).createEndpoint({ maxReadsIn: 4, maxReadsOut: 2 });
  const { request } = await connectForeign(t, endpoint);
  t.deepEqual(request, {
    key: 'MPA ID Req Frame',
    flags: Mpa.enhanced | Mpa.offer,
    revision: 2,
    words: 0x8004c002,
    privateData: Buffer.from('hello'),
  });
});
