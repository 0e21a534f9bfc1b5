/** What a peer causes goes to its connection if nobody handles it. ava fails on any that escapes. */
import { once } from 'node:events';
import { setImmediate as turn } from 'node:timers/promises';
import test from 'ava';
import { connect } from '../helpers.js';
import { open, pair } from './helpers.js';

const TIMEOUT = { timeout: 1 };

const UNHANDLED = {
  'a send that finds no receive': ({ ep, lmr }) => ep.send(lmr, TIMEOUT),
  'a receive that is chained': ({ ep, lmr }) => ep.receive(lmr, TIMEOUT).then(() => undefined),
  'a send that waits its turn': ({ ep, lmr }) => [ep.send(lmr), ep.send(lmr, TIMEOUT)],
};

for (const [name, call] of Object.entries(UNHANDLED)) {
  test(`an unhandled timeout breaks the connection: ${name}`, async (t) => {
    const { a } = await pair(t, { maxRequests: 1 });
    void call(a);
    t.is(await a.ep.closed, 'broken');
    t.is(a.ep.error.code, 'DAT_TIMEOUT_EXPIRED');
  });
}

test('a timeout that is handled leaves the connection up', async (t) => {
  const { a, b } = await pair(t);
  const error = await t.throwsAsync(a.ep.send(a.lmr, TIMEOUT), { code: 'DAT_TIMEOUT_EXPIRED' });
  for (let i = 0; i < 3; i++) await turn();
  await Promise.all([b.ep.receive(b.lmr), error.completion]);
  t.is(a.ep.state, 'connected');
});

test("an unhandled timeout of a disconnect is the endpoint's error", async (t) => {
  const { a } = await pair(t);
  void a.ep.send(a.lmr);
  void a.ep.disconnect(TIMEOUT);
  await a.ep.closed;
  for (let i = 0; i < 3; i++) await turn();
  t.is(a.ep.error.code, 'DAT_TIMEOUT_EXPIRED');
});

test.serial('an unhandled timeout of a wait for events is a warning', async (t) => {
  const { ia } = open(t);
  void ia.createEventDispatcher().wait(TIMEOUT);
  void ia.createNotificationObject().wait(TIMEOUT);
  const [warning] = await once(process, 'warning');
  t.is(warning.code, 'UDAPL_UNHANDLED');
  await t.throwsAsync(ia.createEventDispatcher().wait(TIMEOUT), { code: 'DAT_TIMEOUT_EXPIRED' });
});

test('a peer that serves no reads breaks only its own connection', async (t) => {
  const { pz } = open(t);
  const [client, server] = [pz.createEndpoint({ maxReadsIn: 0 }), pz.createEndpoint()];
  await connect(client, server);
  const lmr = pz.allocate(8, { access: ['remote-read'] });
  void server.read(lmr, lmr.remote());
  t.is(await server.closed, 'broken');
  t.is(server.error.code, 'DAT_MODEL_NOT_SUPPORTED');
});

test('a peer that leaves does not end a server whose async subscriber catches nothing', async (t) => {
  const { ia, pz } = open(t);
  const point = ia.listen({ createEndpoints: { zone: pz } });
  const left = new Promise((resolve) => {
    point.requests$.subscribe(async (request) => {
      const { endpoint } = request;
      try {
        await Promise.all([endpoint.receive(pz.allocate(8)), request.accept()]);
      } finally {
        resolve(endpoint.state);
      }
    });
  });
  const client = pz.createEndpoint();
  await client.connect({ port: point.port });
  client.close();
  t.is(await left, 'disconnected');
  await turn();
});

test('a service point whose backlog is used up says that it is full', async (t) => {
  const { ia, pz } = open(t);
  const { port } = ia.listen({ backlog: 1 });
  const attempts = [0, 1].map(() => pz.createEndpoint().connect({ port }));
  const error = await t.throwsAsync(Promise.race(attempts), { message: /server is full.*backlog/ });
  t.deepEqual([error.reason, error.privateData.length], ['peer-rejected', 0]);
});
