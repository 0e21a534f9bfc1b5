/** DAT endpoints: echoes, writes that are read back, atomics and windows. */
import assert from 'node:assert/strict';
import { RemoteSegment } from 'udapl';
import { checkBytes, oneOf, payload, writableBytes } from '../bytes.js';
import { ignoreLoss, STALL_MS } from '../faults.js';

const SIZE = 1 << 17;
const SLOTS = 4;
const COUNTER_SIZE = 8;
const SILENCE_MS = STALL_MS / 4;

export const OPERATIONS = ['echoes', 'writes'];

const memoryOf = (zone, size, options) =>
  oneOf(
    () => zone.allocate(size, options),
    () => zone.register(writableBytes(zone.adapter, size), options),
  )();

async function echo({ adapter, lossy }, request) {
  const zone = adapter.createProtectionZone();
  const events = adapter.createEventDispatcher({ streams: ['dto'] });
  const sharedQueue = oneOf(true, false) ? zone.createSharedReceiveQueue() : undefined;
  const endpoint = zone.createEndpoint({ requests: events, receives: events, sharedQueue });
  const atomic = adapter.attributes.atomics ? ['remote-atomic'] : [];
  const access = ['remote-read', 'remote-write', ...atomic];
  const slots = memoryOf(zone, SLOTS * SIZE);
  const target = memoryOf(zone, COUNTER_SIZE + SIZE, { access });
  const slot = (index, length = SIZE) => slots.segment(index * SIZE, length);
  const expect = (cookie) => (sharedQueue ?? endpoint).postReceive(slot(cookie), { cookie });
  for (let index = 0; index < SLOTS; index++) expect(index);
  // A killed peer's disconnect request can be lost, and a device does not probe idle connections.
  const silence = lossy ? setTimeout(() => endpoint.close(), SILENCE_MS) : undefined;
  events.events$.subscribe(({ operation, status, length, cookie }) => {
    silence?.refresh();
    if (status !== 'success' || !endpoint.isOpen) return;
    if (operation === 'send') expect(cookie);
    else endpoint.postSend(slot(cookie, length), { cookie });
  });
  try {
    await request.accept(endpoint, { privateData: target.remote().encode(), timeout: STALL_MS });
    await endpoint.closed;
  } finally {
    clearTimeout(silence);
    for (const each of [endpoint, sharedQueue, events, slots, target, zone]) each?.close();
  }
}

export function serve(participant) {
  const point = participant.adapter.listen();
  point.requests$.subscribe((request) => echo(participant, request).catch(ignoreLoss));
  return { address: { host: point.address, port: point.port }, close: () => point.close() };
}

export async function visit(participant, { host, port }, checked) {
  const { adapter } = participant;
  const zone = adapter.createProtectionZone();
  const endpoint = zone.createEndpoint();
  const source = memoryOf(zone, SIZE);
  const sink = memoryOf(zone, SIZE);
  const window = adapter.attributes.windows ? zone.createRemoteRegion() : undefined;
  try {
    const { privateData } = await endpoint.connect({ host, port, timeout: STALL_MS });
    const remote = RemoteSegment.decode(privateData);
    const target = remote.slice(COUNTER_SIZE, SIZE);
    let additions = 0n;
    await participant.repeat(200, async (left) => {
      const expected = payload(SIZE);
      source.bytes.set(expected);
      const [from, to] = [source, sink].map((region) => region.segment(0, expected.length));
      const operation = oneOf(...OPERATIONS);
      if (operation === 'echoes') {
        const [{ length }] = await Promise.all([endpoint.receive(sink), endpoint.send(from)]);
        assert.equal(length, expected.length);
      } else await Promise.all([endpoint.write(from, target), endpoint.read(to, target)]);
      checked(operation, checkBytes(to.bytes, expected));
      if (left % 16 === 1) await window?.bind(endpoint, to);
      if (left % 8 === 1 && endpoint.attributes.atomics) {
        const { value } = await endpoint.fetchAdd(sink.segment(0, COUNTER_SIZE), remote, 1);
        assert.equal(value, additions++);
      }
    });
    // Disconnect gracefully, abruptly or by closing, with work in flight.
    endpoint.receive(sink).catch(ignoreLoss);
    endpoint.send(source).catch(ignoreLoss);
    if (oneOf(true, true, false)) await endpoint.disconnect({ abrupt: oneOf(true, false) });
  } finally {
    for (const each of [endpoint, window, source, sink, zone]) each?.close();
  }
}
