/** Datagrams from a node that is broken or hostile. FUZZ_RUNS and FUZZ_SEED steer the run. */
import test from 'ava';
import fc from 'fast-check';
import { DatError } from 'udapl';
import { discoverFabric } from 'udapl/mad';
import { decodeMad, encodeMad } from '../../dist/mad/wire.js';
import { fuzzSettings } from '../fuzz-settings.js';
import { quickOrFull } from '../matrix.js';
import { fakeDriver, replyTo, requestOf } from './fake-driver.js';

const settings = fuzzSettings(quickOrFull(30, 200));

const bytesOf = (length) => fc.uint8Array({ minLength: length, maxLength: length });
const byte = fc.nat(255);

/** Changes some bytes of a datagram, mostly in its header, and sometimes its length. */
const damage = fc
  .tuple(
    fc.array(fc.tuple(fc.oneof(fc.nat(23), byte), byte), { maxLength: 4 }),
    fc.oneof({ arbitrary: fc.constant(256), weight: 4 }, fc.nat(300)),
  )
  .map(([edits, length]) => (datagram) => {
    const damaged = Buffer.alloc(length);
    datagram.copy(damaged);
    for (const [offset, value] of edits) damaged[offset] = value;
    return damaged;
  });

test('any bytes are refused, or decode to what encodes back to them', (t) => {
  const property = fc.property(bytesOf(255), fc.boolean(), damage, (rest, directed, spoil) => {
    const bytes = spoil(Buffer.from([1, directed ? 0x81 : rest[0], ...rest.subarray(1)]));
    const mad = decodeMad(bytes);
    if (bytes.length < 24 || bytes.length > 256 || bytes[0] !== 1) return mad === undefined;
    const expected = Buffer.concat([bytes], 256).fill(0, 6, 8).fill(0, 18, 20);
    if (expected[1] === 0x81) expected[4] &= 0x7f;
    // What was decoded must not share memory with the buffer that it came in.
    bytes.fill(0xee);
    return expected.equals(encodeMad(mad));
  });
  t.notThrows(() => fc.assert(property, settings));
});

const QUERIES = ['nodeInfo', 'nodeDescription', 'portInfo', 'portCounters', 'extendedPortCounters'];

function isSound(value, key) {
  if (typeof value === 'object') return Object.entries(value).every(([k, v]) => isSound(v, k));
  if (/guid|prefix/i.test(key)) return /^0x[\da-f]{16}$/.test(value);
  if (typeof value === 'string') return value.length <= 64 && !value.includes('\0');
  return typeof value === 'bigint' ? value >= 0n : Number.isSafeInteger(value) && value >= 0;
}

test('a damaged reply gives a sound value or a DatError', async (t) => {
  const check = async (query, attribute, spoil) => {
    const { open, sent, deliver } = fakeDriver();
    const device = open();
    const args = query.startsWith('node') ? [] : [1];
    const answer = device.port()[query]({ lid: 1 }, ...args, { retries: 0 });
    deliver(spoil(replyTo(sent[0], { attribute })));
    deliver(sent[0].bytes, { timedOut: true });
    return answer.then(isSound, (error) => error instanceof DatError).finally(() => device.close());
  };
  const property = fc.asyncProperty(fc.constantFrom(...QUERIES), bytesOf(192), damage, check);
  await t.notThrowsAsync(fc.assert(property, settings));
});

test('a damaged request gets at most one reply, and a reply gets none', async (t) => {
  const check = async (managementClass, method, spoil) => {
    const { open, sent, deliver } = fakeDriver();
    const device = open();
    device.serve({ managementClass, methods: [1, 2, 3, 5, 6], handler: ({ data }) => ({ data }) });
    const request = spoil(requestOf({ managementClass, method }));
    deliver(request);
    await Promise.resolve();
    device.close();
    const valid = decodeMad(request)?.managementClass === managementClass && request[2] === 1;
    if (!valid || ![1, 2, 5, 6].includes(request[3])) return sent.length === 0;
    const [{ bytes }, ...more] = sent;
    const id = (datagram) => datagram.toString('hex', 8, 16);
    return more.length === 0 && bytes.length === 256 && id(bytes) === id(request);
  };
  const property = fc.asyncProperty(fc.constantFrom(1, 9, 0x81), fc.nat(8), damage, check);
  await t.notThrowsAsync(fc.assert(property, settings));
});

test('a walk over nodes that contradict themselves ends, with no cable to nowhere', async (t) => {
  const small = fc.nat(4);
  const answer = fc.record({ type: small, ports: small, guid: small, enter: small, up: small });
  const check = async (answers) => {
    let turn = 0;
    const respond = (sent) => {
      const { type, ports, guid, enter, up } = answers[turn++ % answers.length];
      const attribute = Buffer.alloc(64);
      attribute.set([Math.min(type, 2), ports], 2);
      attribute.set([guid], 19);
      attribute.set([up ? 4 : 1, up ? 0x50 : 0x20, 0, 0, enter], 32);
      return replyTo(sent, { attribute });
    };
    const { nodes } = await discoverFabric(fakeDriver({ respond }).open().port());
    const guids = new Set(nodes.map(({ guid }) => guid));
    const peers = nodes.flatMap(({ ports }) => ports.flatMap(({ peer }) => peer ?? []));
    return guids.size === nodes.length && peers.every(({ guid }) => guids.has(guid));
  };
  const property = fc.asyncProperty(fc.array(answer, { minLength: 1, maxLength: 30 }), check);
  await t.notThrowsAsync(fc.assert(property, settings));
});
