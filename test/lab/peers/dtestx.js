/**
 * The other end of uDAPL's `dtestx`: a write with immediate data, a compare-and-swap, and two
 * fetch-and-adds in each direction. It keeps step as the original does, by pauses.
 *
 *     node dtestx.js ADAPTER [SERVER]
 */
import assert from 'node:assert/strict';
import { setTimeout } from 'node:timers/promises';
import { firstValueFrom } from 'rxjs';
import { openAdapter, RemoteSegment } from 'udapl';
import * as dapl from '../../../dist/examples/dapl-greeting.js';
import { peerText } from '../../../dist/examples/program.js';

const PORT = 31112;
const SIZE = 256;
const SECOND = 1000;

/** uDAPL leaves immediate data in host order, so on the wire these are 0x1111 and 0x7777 reversed. */
const SERVER = { text: 'Server data', immediate: 0x1111_0000, word: 0x12345n, start: 0x10n };
const CLIENT = {
  text: 'Client written data',
  immediate: 0x7777_0000,
  word: 0x54321n,
  start: 0x100n,
};
/** The server's comparison is meant to fail, and the client's to succeed. */
Object.assign(SERVER, { compare: 0x654321n, swap: 0x6789an, swapped: 0x98765n, add: 0x100n });
Object.assign(CLIENT, { compare: 0x12345n, swap: 0x98765n, swapped: 0x54321n, add: 0x10n });

const [name, host] = process.argv.slice(2);
const [me, peer] = host === undefined ? [SERVER, CLIENT] : [CLIENT, SERVER];

const adapter = openAdapter(name);
const zone = adapter.createProtectionZone();
const target = zone.allocate(SIZE, { access: ['remote-read', 'remote-write', 'remote-atomic'] });
const word = new BigUint64Array(target.bytes.buffer, target.bytes.byteOffset, 1);
const [inbox, outbox, result] = [SIZE, SIZE, 8].map((size) => zone.allocate(size));
const endpoint = zone.createEndpoint({ maxReadsIn: 4, maxReadsOut: 4 });
const greeting = { address: adapter.attributes.address, adapter: name };

let described, written;
function postReceives() {
  described = endpoint.receive(inbox);
  written = endpoint.receive([]);
}

if (host === undefined) {
  postReceives();
  const listener = adapter.listen({ port: PORT, endpoint });
  await dapl.greetClient(greeting, dapl.GREETING_PORT, () => console.log('listening'));
  await (await firstValueFrom(listener.requests$)).accept();
} else {
  const { address } = await dapl.readGreeting(host, dapl.GREETING_PORT, greeting);
  const options = { host: address, port: PORT, privateData: new Uint8Array(4) };
  await dapl.connectWithRetry(endpoint, options, postReceives);
}

await endpoint.send(zone.register(target.remote().encode()));
assert.equal((await described).length, 16);
const remote = RemoteSegment.decode(inbox.bytes);

outbox.bytes.set(Buffer.from(me.text));
await endpoint.write(outbox, remote, { immediate: me.immediate });
const arrival = await written;
assert.deepEqual(
  [arrival.written, arrival.length, arrival.immediate],
  [true, SIZE, peer.immediate],
);
assert.equal(peerText(target.bytes), peer.text);

word[0] = me.word;
await setTimeout(SECOND);
assert.equal((await endpoint.compareSwap(result, remote, me.compare, me.swap)).value, peer.word);
await setTimeout(2 * SECOND);
assert.equal(word[0], me.swapped);

word[0] = me.start;
for (const before of [peer.start, peer.start + me.add]) {
  await setTimeout(SECOND);
  assert.equal((await endpoint.fetchAdd(result, remote, me.add)).value, before);
}
await setTimeout(SECOND);
assert.equal(word[0], me.start + 2n * peer.add);

await endpoint.disconnect();
adapter.close();
console.log('immediate data and atomics agree');
