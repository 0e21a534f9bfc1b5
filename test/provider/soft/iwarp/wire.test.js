import { randomBytes } from 'node:crypto';
import test from 'ava';
import { crc32c } from '../../../../dist/provider/soft/iwarp/crc32c.js';
import { connectForeign, openZone, regionOf } from './fixtures.js';
import { bitwiseCrc32c, hex, Mpa, Ready } from './foreign-peer.js';

const sum = (bytes, start, end) =>
  crc32c(new DataView(bytes.buffer, bytes.byteOffset, bytes.length), start, end) >>> 0;

test('CRC32c gives the check value', (t) => {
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
