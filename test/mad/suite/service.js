import { setImmediate as turn } from 'node:timers/promises';
import test from 'ava';
import { config, firstValueFrom, take, toArray } from 'rxjs';
import { until } from '../../helpers.js';
import { fakeDriver, requestOf } from '../fake-driver.js';

function serve(t, options, driverOptions) {
  const fake = fakeDriver({ ports: [1, 2], ...driverOptions });
  const service = fake.open().serve({ managementClass: 9, methods: [1, 2, 3, 5], ...options });
  t.teardown(() => service.close());
  const statuses = () => fake.sent.map(({ bytes }) => bytes.readUInt16BE(4));
  return { ...fake, service, statuses };
}

test('a reply goes back the way its request came, with the method that answers it', async (t) => {
  const { deliver, sent } = serve(t, { handler: ({ port }) => ({ data: Uint8Array.of(port) }) });
  const from = { lid: 7, queuePair: 1, serviceLevel: 3, partitionIndex: 2 };
  for (const method of [1, 2, 3, 5, 6]) deliver(requestOf({ method }), { port: 2, from });
  await turn();
  t.deepEqual(
    sent.map(({ port, to, bytes }) => [
      port,
      to,
      bytes[3],
      bytes.toString('hex', 8, 16),
      bytes[24],
    ]),
    [0x81, 0x81, 0x07].map((method) => [2, from, method, '0102030405060708', 2]),
  );
});

test('a reply by directed route keeps the route, and turns it round', async (t) => {
  const handler = () => ({ data: new Uint8Array(232).fill(0xaa) });
  const { deliver, sent } = serve(t, { managementClass: 0x81, handler });
  const request = requestOf({ managementClass: 0x81 });
  deliver(request.fill(2, 6, 8).fill(0xff, 32, 36).fill(3, 128));
  await turn();
  const [{ bytes }] = sent;
  t.is(bytes.toString('hex', 3, 8), '8180000202');
  t.deepEqual([bytes[32], bytes[64], bytes[128], bytes[255]], [0xff, 0xaa, 3, 3]);
});

test('what is declined goes to a subscriber, or else is refused', async (t) => {
  const handler = async ({ attribute }) => (attribute === 1 ? 'consumed' : 'declined');
  const { service, deliver, statuses } = serve(t, { handler });
  for (const request of [{ attribute: 1 }, { method: 5 }, {}]) deliver(requestOf(request));
  await turn();
  t.deepEqual(statuses(), [0x0c]);
  const next = firstValueFrom(service.requests$);
  deliver(requestOf({ attribute: 2 }));
  const request = await next;
  t.like(request, { attribute: 2, port: 1, from: { lid: 7 } });
  request.reply();
  t.throws(() => request.reply(), { code: 'DAT_INVALID_STATE' });
  t.deepEqual(statuses(), [0x0c, 0]);
});

test('with no handler requests queue, and an unsubscribe loses none', async (t) => {
  const { service, deliver, sent } = serve(t);
  for (const attribute of [1, 2, 3]) deliver(requestOf({ attribute }));
  t.is((await firstValueFrom(service.requests$)).attribute, 1);
  const rest = await firstValueFrom(service.requests$.pipe(take(2), toArray()));
  t.like(rest, [{ attribute: 2 }, { attribute: 3 }]);
  const end = firstValueFrom(service.requests$.pipe(toArray()));
  service.close();
  t.deepEqual(await end, []);
  rest[0].reply();
  t.deepEqual(sent, []);
});

test('a loop takes the requests in order, leaving it loses none, and a close ends it', async (t) => {
  const { service, deliver } = serve(t);
  for (const attribute of [1, 2]) deliver(requestOf({ attribute }));
  const seen = [];
  for await (const { attribute } of service) {
    seen.push(attribute);
    break;
  }
  t.true(service.isOpen);
  for await (const { attribute } of service) {
    seen.push(attribute);
    setImmediate(() => (attribute === 2 ? deliver(requestOf({ attribute: 3 })) : service.close()));
  }
  t.deepEqual(seen, [1, 2, 3]);
});

test('what is declined waits for a loop that is busy, and is refused once the loop ends', async (t) => {
  const handler = ({ attribute }) => (attribute === 9 ? { status: 9 } : 'declined');
  const { service, deliver, statuses } = serve(t, { handler });
  setImmediate(() => deliver(requestOf({ attribute: 1 })));
  for await (const request of service) {
    request.reply({ status: request.attribute });
    if (request.attribute === 2) break;
    for (const attribute of [2, 3, 9]) deliver(requestOf({ attribute }));
    await until(() => statuses().includes(9));
  }
  t.deepEqual(statuses(), [1, 9, 2, 0x0c]);
});

test('what is declined is refused if the last subscriber leaves before it', async (t) => {
  const { service, deliver, statuses } = serve(t, { handler: () => 'declined' });
  const first = firstValueFrom(service.requests$);
  for (const attribute of [1, 2]) deliver(requestOf({ attribute }));
  t.is((await first).attribute, 1);
  t.deepEqual(statuses(), [0x0c]);
});

test('a loop is refused while there is a subscriber', async (t) => {
  const { service } = serve(t);
  service.requests$.subscribe();
  await t.throwsAsync(service[Symbol.asyncIterator]().next(), { code: 'DAT_INVALID_STATE' });
});

test('a request that a reader has taken no longer counts as held', async (t) => {
  const { service, deliver, statuses } = serve(t);
  const requests = service[Symbol.asyncIterator]();
  for (let count = 0; count < 260; count++) {
    // One goes straight to the waiting loop, and one through the queue.
    const both = Promise.all([requests.next(), requests.next()]);
    deliver(requestOf());
    deliver(requestOf());
    t.deepEqual(statuses(), []);
    await both;
  }
});

test('past 256 held requests the sender is told that the service is busy', (t) => {
  for (const options of [{}, { handler: () => new Promise(() => {}) }]) {
    const { deliver, statuses } = serve(t, options);
    for (let count = 0; count < 258; count++) deliver(requestOf());
    t.deepEqual(statuses(), [1, 1]);
  }
});

test.serial("a handler's mistake is reported, and costs no other request", async (t) => {
  const outcomes = [() => Promise.reject(new Error('oops')), () => undefined, () => ({})];
  const { deliver, statuses } = serve(t, { handler: () => outcomes.shift()() });
  const errors = [];
  t.teardown(() => (config.onUnhandledError = null));
  await new Promise((resolve) => {
    config.onUnhandledError = ({ message }) => errors.push(message) === 2 && resolve();
    for (let count = 0; count < 3; count++) deliver(requestOf());
  });
  t.regex(errors.join(), /oops,A handler's result must be/);
  t.deepEqual(statuses(), [0x0c, 0x0c, 0]);
});

test('a sender that cannot be reached does not make a reply throw', async (t) => {
  const { service, deliver } = serve(t, {}, { fails: (entry) => entry === 'send' });
  deliver(requestOf());
  const request = await firstValueFrom(service.requests$);
  t.notThrows(() => request.reply());
});
