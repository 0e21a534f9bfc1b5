import test from 'ava';
import { RemoteSegment } from 'udapl';

const parts = ({ address, length, key }) => ({ address, length, key });

test('the encoding is address, length and key, big-endian, with all 64 bits kept', (t) => {
  const original = { address: 0xfedcba9876543210n, length: 0x80000001, key: 0xf0000002 };
  const encoded = RemoteSegment.from(original).encode();
  t.is(Buffer.from(encoded).toString('hex'), 'fedcba987654321080000001f0000002');
  t.deepEqual(parts(RemoteSegment.decode(encoded)), original);
});

test('decoding respects the offset of a view and ignores padding', (t) => {
  const bytes = new Uint8Array(60);
  bytes.set(RemoteSegment.from({ address: 4096, length: 5, key: 6 }).encode(), 4);
  t.deepEqual(parts(RemoteSegment.decode(bytes.subarray(4))), {
    address: 4096n,
    length: 5,
    key: 6,
  });
});

test('a slice carries into the high word', (t) => {
  const whole = RemoteSegment.from({ address: 0x1_ffff_fff0n, length: 2 ** 33, key: 1 });
  t.deepEqual(parts(whole.slice(0x20, 8)), { address: 0x2_0000_0010n, length: 8, key: 1 });
  t.is(whole.slice(2 ** 32 + 16).address, 0x3_0000_0000n);
  t.is(whole.slice(16).length, 2 ** 33 - 16);
});

test('bad parts are refused by name', (t) => {
  const good = { address: 0, length: 8, key: 1 };
  const refused = (call, message) => t.throws(call, { code: 'DAT_INVALID_PARAMETER', message });
  refused(() => RemoteSegment.from({ ...good, address: -1 }), /address/);
  refused(() => RemoteSegment.from({ ...good, address: 2n ** 64n }), /address/);
  refused(() => RemoteSegment.from({ ...good, length: 1.5 }), /length/);
  refused(() => RemoteSegment.from({ ...good, key: 2 ** 32 }), /key/);
  refused(() => RemoteSegment.from(undefined), /address/);
  refused(() => RemoteSegment.from(good).slice(4, 5), /length/);
  refused(() => RemoteSegment.from({ ...good, length: 2 ** 32 }).encode(), /length/);
  refused(() => RemoteSegment.decode(new Uint8Array(15)), /16 bytes/);
});
