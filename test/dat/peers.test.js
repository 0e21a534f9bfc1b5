/** What a peer causes goes to its connection if nobody handles it. ava fails on any that escapes. */
import { once } from 'node:events';
import { setImmediate as turn } from 'node:timers/promises';
import test from 'ava';
import { WorkQueue } from '../../dist/dat/endpoint/work-queue.js';
import { connect, failureOf, range, until, yieldsToEventLoop } from '../helpers.js';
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
  // Once a later timeout has broken its own connection, this one has had its chance.
  const other = (await pair(t)).a;
  void other.ep.send(other.lmr, TIMEOUT);
  await other.ep.closed;
  await Promise.all([b.ep.receive(b.lmr), error.completion]);
  t.is(a.ep.state, 'connected');
});

test("an unhandled timeout of a disconnect is the endpoint's error", async (t) => {
  const { a } = await pair(t);
  void a.ep.send(a.lmr);
  void a.ep.disconnect(TIMEOUT);
  await a.ep.closed;
  await until(() => a.ep.error !== undefined);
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

test.serial('a peer that serves no reads breaks only its own connection', async (t) => {
  const { pz } = open(t);
  const client = pz.createEndpoint({ maxReadsIn: 0 });
  const server = pz.createEndpoint();
  await connect(client, server);
  const lmr = pz.allocate(8, { access: ['remote-read'] });
  t.true(await yieldsToEventLoop(() => server.read(lmr, lmr.remote())));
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

/** Runs an action as a subscriber to one of the adapter's streams. */
function inSubscriber(ia, action) {
  const evd = ia.createEventDispatcher();
  evd.events$.subscribe(async () => await action());
  evd.post();
}

test('a repost to an endpoint that was closed when its peer left ends nothing', async (t) => {
  const { a } = await pair(t);
  a.ep.close();
  t.throws(() => a.ep.postReceive(a.lmr), { code: 'DAT_INVALID_HANDLE' });
  await new Promise((resolve) => {
    inSubscriber(a.ep.adapter, () => [resolve(), a.ep.postReceive(a.lmr)]);
  });
  await turn();
});

test('a region that a timeout keeps from closing breaks only its connection', async (t) => {
  const join = (error, suppressed) => Object.assign(new Error(), { error, suppressed });
  for (const combine of [(error) => error, join]) {
    const { a } = await pair(t);
    inSubscriber(a.ep.adapter, async () => {
      const timeout = await failureOf(a.ep.receive(a.lmr, TIMEOUT));
      throw combine(
        t.throws(() => a.lmr.close(), { code: 'DAT_INVALID_STATE' }),
        timeout,
      );
    });
    t.is(await a.ep.closed, 'broken');
    t.deepEqual([a.ep.error.code, a.lmr.isOpen], ['DAT_TIMEOUT_EXPIRED', false]);
  }
});

test("a timeout also covers the regions of its endpoint's other operations", async (t) => {
  const { a } = await pair(t);
  const other = a.lmr.zone.allocate(8);
  inSubscriber(a.ep.adapter, async () => {
    try {
      void a.ep.send(other);
      await a.ep.receive(a.lmr, TIMEOUT);
    } finally {
      other.close();
    }
  });
  t.is(await a.ep.closed, 'broken');
  t.deepEqual([a.ep.error.code, other.isOpen], ['DAT_TIMEOUT_EXPIRED', false]);
});

test('timeouts of many posted receives visit each a few times, not once for each', async (t) => {
  const COUNT = 200;
  const queue = new WorkQueue(
    { checkCanPost: () => undefined, start: () => undefined },
    open(t).pz,
    COUNT,
  );
  let records = 0;
  const region = {
    set timeout(_record) {
      records++;
    },
  };
  const prepare = () => {
    const work = queue.next();
    work.firstSpan = work.spans[0] = { region };
    work.spanCount = 1;
    return work;
  };
  await Promise.all(range(COUNT).map(() => failureOf(queue.promise('receive', TIMEOUT, prepare))));
  t.true(records >= COUNT && records <= 2 * COUNT, `${records} records`);
});

test('a request whose accept finds the endpoint taken is rejected, not kept', async (t) => {
  const { ia, pz } = open(t);
  const point = ia.listen();
  const server = pz.createEndpoint();
  point.requests$.subscribe(async (request) => await request.accept(server));
  await pz.createEndpoint().connect({ port: point.port });
  await t.throwsAsync(pz.createEndpoint().connect({ port: point.port }), {
    code: 'DAT_CONNECTION_EVENT_PEER_REJECTED',
  });
  await until(() => ia.resources()['connection-request'] === 0);
});

test('a lookup that its endpoint cannot answer is rejected, not kept', async (t) => {
  const { ia, pz } = open(t);
  const endpoint = pz.createDatagramEndpoint();
  const point = ia.listen({ portSpace: 'udp', host: '127.0.0.2' });
  point.requests$.subscribe((request) => request.answer(endpoint));
  const route = ia.createRoute({ portSpace: 'udp' });
  await route.resolveAddress({ host: '127.0.0.2', port: point.port });
  await route.resolveRoute();
  await t.throwsAsync(route.lookup(), { code: 'DAT_CONNECTION_EVENT_PEER_REJECTED' });
  t.is(ia.resources()['connection-request'], 0);
});
