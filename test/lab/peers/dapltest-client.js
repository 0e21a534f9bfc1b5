/**
 * A client of uDAPL's `dapltest -T S`: a transaction test with validation on, in which each side
 * writes, reads and sends. With `corrupt` it writes one wrong byte, which the server should notice.
 *
 *     node dapltest-client.js ADAPTER SERVER [corrupt]
 *
 * All numbers on the wire are little-endian.
 */
import assert from 'node:assert/strict';
import { openAdapter, RemoteSegment } from 'udapl';
import { connectWithRetry } from '../../../dist/examples/dapl-greeting.js';

const [name, host, corrupt] = process.argv.slice(2);

const CONTROL_PORT = 62000;
const CONTROL_SIZE = 8192;
const VERSION = 6;
const LITTLE_ENDIAN = 1;
const TRANSACTION_TEST = 1;
const ITERATIONS = 50;
const SIZE = 4096;
const SYNC_SIZE = 64;
const [KEY_SIZE, KEYS_SIZE] = [12, 1200];
const TYPES = ['read', 'write', 'send'];

const adapter = openAdapter(name);
const zone = adapter.createProtectionZone();

const operation = (by, type) => ({
  by,
  type,
  memory: zone.allocate(SIZE, { access: ['remote-read', 'remote-write'] }),
  isOutgoing: (by === 'client') === (type !== 'read'),
});
const checked = ['write', 'read', 'send'].flatMap((type) =>
  ['client', 'server'].map((by) => operation(by, type)),
);
/** Three more sends give each side a quiet moment in which to check and refill its buffers. */
const [clientsTurn, serversTurn, resume] = ['server', 'client', 'server'].map((by) =>
  operation(by, 'send'),
);
const operations = [...checked, clientsTurn, serversTurn, resume];

function message(size, write) {
  const bytes = Buffer.alloc(size);
  write(bytes);
  return zone.register(bytes);
}

function putWords(bytes, offset, words) {
  words.forEach((word, i) => bytes.writeUInt32LE(word, offset + 4 * i));
}

function writeCommand(bytes) {
  putWords(bytes, 0, [VERSION, LITTLE_ENDIAN]);
  bytes.write(host, 8);
  const [threads, endpoints, validate] = [1, 1, 1];
  putWords(bytes, 264, [ITERATIONS, threads, endpoints]);
  putWords(bytes, 288, [validate]);
  putWords(bytes, 296, [CONTROL_PORT]);
  bytes.write(name, 304);
  putWords(bytes, 564, [operations.length]);
  operations.forEach(({ by, type }, i) => {
    putWords(bytes, 568 + 20 * i, [Number(by === 'server'), TYPES.indexOf(type), 1, SIZE]);
  });
}

/** Describes the test to the server, and gives the port on which it then listens. */
async function order() {
  const control = zone.createEndpoint({ maxReadsIn: 4, maxReadsOut: 4 });
  const answer = zone.allocate(CONTROL_SIZE);
  let answered;
  await connectWithRetry(control, { host, port: CONTROL_PORT }, () => {
    answered = control.receive(answer);
  });
  const hello = [VERSION, LITTLE_ENDIAN, TRANSACTION_TEST, 1];
  await control.send(message(CONTROL_SIZE, (bytes) => putWords(bytes, 0, hello)));
  await control.send(message(CONTROL_SIZE, writeCommand));
  assert.equal((await answered).length, CONTROL_SIZE);
  await control.disconnect();
  const bytes = Buffer.from(answer.bytes);
  assert.equal(bytes.readUInt32LE(0), VERSION);
  return bytes.readUInt32LE(8);
}

function writeKeys(bytes) {
  operations.forEach(({ by, type, memory }, i) => {
    if (by === 'client' || type === 'send') return;
    bytes.writeUInt32LE(memory.remote().key, KEY_SIZE * i);
    bytes.writeBigUInt64LE(memory.remote().address, KEY_SIZE * i + 4);
  });
}

function readKeys(bytes) {
  operations.forEach((each, i) => {
    const [key, address] = [
      bytes.readUInt32LE(KEY_SIZE * i),
      bytes.readBigUInt64LE(KEY_SIZE * i + 4),
    ];
    each.remote = RemoteSegment.from({ key, address, length: SIZE });
  });
}

const port = await order();
const endpoint = zone.createEndpoint({ maxReadsIn: 4, maxReadsOut: 4 });
const [keys, sync] = [KEYS_SIZE, SYNC_SIZE].map((size) => zone.allocate(size));
const arrivals = [];
const expect = (memory) => arrivals.push([endpoint.receive(memory), memory.length]);

async function hear() {
  const [arrival, size] = arrivals.shift();
  assert.equal((await arrival).length, size);
}

/** Fills what we give and posts receives for what we get, or for the closing message. */
function prepare(iteration) {
  if (iteration === ITERATIONS) return expect(sync);
  for (const { by, type, memory, isOutgoing } of operations) {
    if (by === 'server' && type === 'send') expect(memory);
    else if (isOutgoing) memory.bytes.fill(iteration + 1);
  }
  if (corrupt && iteration === 3) checked[0].memory.bytes[100] ^= 0xff;
}

function check(iteration) {
  for (const { by, type, memory } of checked.filter(({ isOutgoing }) => !isOutgoing)) {
    const isRight = memory.bytes.every((byte) => byte === (iteration + 1) % 256);
    assert.ok(isRight, `the ${by}'s ${type} has wrong data in iteration ${iteration}`);
  }
}

[keys, sync].forEach(expect);
prepare(0);
await endpoint.connect({ host, port, privateData: Buffer.from('DAPL and RDMA rule! Test 4321.') });
await endpoint.send(message(KEYS_SIZE, writeKeys));
await hear();
readKeys(Buffer.from(keys.bytes));
await hear();
await endpoint.send(sync);

for (let iteration = 0; iteration < ITERATIONS; iteration++) {
  for (const each of operations) {
    const { by, type, memory, remote } = each;
    if (by === 'client')
      await (type === 'send' ? endpoint.send(memory) : endpoint[type](memory, remote));
    else if (type === 'send') await hear();
    if (each !== clientsTurn) continue;
    check(iteration);
    prepare(iteration + 1);
  }
}

await hear();
await endpoint.send(sync);
await endpoint.disconnect();
adapter.close();
console.log(`${ITERATIONS} iterations validated`);
