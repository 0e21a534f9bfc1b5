/** `readDirectly`, which copies ranges of a peer's allocated memory with no work requests. */
import test from 'ava';
import { open } from '../../../dat/helpers.js';
import { connect } from '../../../helpers.js';

const READABLE = { access: ['remote-read'] };

async function setUp(t) {
  const { ia, pz } = open(t, { links: ['shm'] });
  const [reader, owner] = [pz.createEndpoint(), pz.createEndpoint()];
  await connect(reader, owner);
  const sink = new Uint8Array(3);
  const { readDirectly } = reader.connection.info;
  const read = ({ addressHigh, addressLow, keyWord, length }, bounds = [6, 2, 0, 1]) => {
    const address = { remoteAddressHigh: addressHigh, remoteAddressLow: addressLow };
    return readDirectly(sink, { ...address, remoteKey: keyWord, length }, bounds);
  };
  return { ia, pz, owner, sink, read };
}

test('it reads only allocated memory that the key and the zone allow', async (t) => {
  const { ia, pz, sink, read } = await setUp(t);
  const memory = pz.allocate(8, READABLE);
  memory.bytes.set([1, 2, 3, 4, 5, 6, 7, 8]);
  t.true(read(memory.remote()));
  t.deepEqual([...sink], [7, 8, 1]);
  t.false(read({ ...memory.remote(), length: 9 }));
  t.false(read(pz.allocate(8, { access: ['remote-write'] }).remote()));
  t.false(read(ia.createProtectionZone().allocate(8, READABLE).remote()));
  t.false(read(pz.register(new Uint8Array(1 << 16), READABLE).remote()));
});

for (const revoked of ['key', 'connection']) {
  test(`a copy does not count if the ${revoked} goes during it`, async (t) => {
    const { pz, owner, read } = await setUp(t);
    const memory = pz.allocate(8, READABLE);
    const alias = pz.register(memory, READABLE);
    // The getter stands in for an owner that runs between the copies of two ranges.
    const revoke = () => ((revoked === 'key' ? alias : owner).close(), 0);
    t.false(read(alias.remote(), Object.defineProperty([6, 2, 0, 1], 2, { get: revoke })));
  });
}
