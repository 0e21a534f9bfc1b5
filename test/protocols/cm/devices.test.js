/** Devices that come and go, and the failures that only a made-up one gives on demand. */
import { setImmediate as turn } from 'node:timers/promises';
import test from 'ava';
import { filter, lastValueFrom, take } from 'rxjs';
import { listAdapters, openAdapter, watchAdapters } from 'udapl';
import { registerProvider } from 'udapl/provider';
import { injectFault } from 'udapl/testing';
import { expandWildcard } from '../../../dist/protocols/cm/wildcard-addresses.js';
import { failureOf, range, until } from '../../helpers.js';
import { pluggedProvider } from './plugged-provider.js';
import { history, nextEvent } from './suite/world.js';
import { worldOf } from './world-of.js';

delete process.env.UDAPL_ADAPTER;
const SOFT = { adapter: 'soft' };
const end = (reason, code) => ({ reason, detail: 'injected', cause: code && { code } });

test.serial(
  'watchAdapters emits the list at once and on each change, until unsubscribed',
  async (t) => {
    const lists = [];
    const watch = watchAdapters().subscribe((all) => lists.push(all.at(-1).name));
    t.deepEqual(lists, ['soft']);
    const provider = pluggedProvider(t);
    await until(() => provider.watchers.size === 1);
    provider.plug('plug0', '127.0.0.2');
    provider.pull('plug0');
    watch.unsubscribe();
    t.deepEqual(lists, ['soft', 'soft', 'plug0', 'soft']);
    t.is(provider.watchers.size, 0);
  },
);

test.serial(
  'a listener with no host takes in a new device, and outlives its removal',
  async (t) => {
    const provider = pluggedProvider(t);
    const w = worldOf(t);
    const { listener, target } = await w.listener({}, { host: undefined });
    const visit = async (host) => {
      const client = w.id(SOFT);
      const connected = client.connect({ host, port: target.port });
      const server = await w.request(listener);
      await Promise.all([server.accept(), connected]);
      await w.exchange(client, server);
      return server;
    };
    const site = { adapter: 'plug0', address: '127.0.0.2' };
    for (let round = 0; round < 2; round++) {
      provider.plug(site.adapter, site.address);
      t.like(await nextEvent(listener, 'listen-started'), site);
      const server = await visit(site.address);
      t.is(server.route.adapter, 'plug0');
      provider.pull('plug0');
      t.like(await nextEvent(listener, 'listen-ended'), site);
      await until(() => server.state === 'failed');
      t.deepEqual(await history(server), ['established', 'disconnected', 'device-removed']);
      t.is((await visit('127.0.0.1')).route.adapter, 'soft');
    }
    await listener.close();
    t.is(provider.watchers.size, 0);
  },
);

test.serial('a wildcard that is left with only soft says why', async (t) => {
  const device = { name: 'locked0', transport: 'roce', ports: [], problem: 'no access' };
  t.teardown(registerProvider({ name: 'locked', list: () => [device], open: () => t.fail() }));
  const warnings = [];
  const { emitWarning } = process;
  t.teardown(() => (process.emitWarning = emitWarning));
  process.emitWarning = (message) => warnings.push(message);
  for (const host of [undefined, undefined]) await worldOf(t).listener({}, { host });
  t.is(warnings.length, 1);
  t.regex(warnings[0], /only the software one: locked0: no access/);
});

test.serial('an address whose port is taken is reported once, and tried again', async (t) => {
  const provider = pluggedProvider(t);
  const w = worldOf(t);
  const { listener, target } = await w.listener({}, { host: undefined });
  const rival = await w.listener(SOFT, { host: '127.0.0.2', port: target.port });
  const events = [];
  listener.events$.subscribe(({ type, error }) => events.push([type, error?.code]));
  provider.plug('plug0', '127.0.0.2');
  provider.plug('plug0', '127.0.0.2');
  await rival.listener.close();
  await until(() => events.length === 2);
  t.deepEqual(events, [
    ['listen-error', 'DAT_CONN_QUAL_IN_USE'],
    ['listen-started', undefined],
  ]);
});

test.serial('the loss of its device ends an id in every state, and a new id works', async (t) => {
  const w = worldOf(t);
  const bound = w.id(SOFT);
  const resolved = w.id(SOFT);
  const socket = w.udp(SOFT);
  const { listener, target, client, server, connected } = await w.knock(SOFT);
  await bound.bind({ host: w.host });
  await resolved.resolveAddress(target);
  await socket.bind({ host: w.host });
  const receive = failureOf(socket.endpoint.receive(w.memory(socket, 8)));
  injectFault(listener.adapter, 'device-removed');
  t.is((await receive).status, 'flushed');
  await t.throwsAsync(connected);
  for (const id of [bound, resolved, socket, listener, client, server]) {
    await nextEvent(id, 'device-removed');
    t.is(id.state, 'failed');
  }
  await t.throwsAsync(server.accept(), { message: /has gone/ });
  const fresh = await w.pair(SOFT);
  await w.exchange(fresh.client, fresh.server);
});

test.serial(
  'requests$ completes when a listener loses its device, also if read late',
  async (t) => {
    const { listener } = await worldOf(t).listener(SOFT);
    const early = listener.requests$.forEach(() => t.fail());
    injectFault(listener.adapter, 'device-removed');
    await early;
    await listener.requests$.forEach(() => t.fail());
    t.regex(listener.error.message, /has gone/);
  },
);

test.serial('every loop over a listener ends when it loses its device', async (t) => {
  const { listener } = await worldOf(t).listener(SOFT);
  const loop = async () => {
    for await (const request of listener) t.fail(request.state);
  };
  const early = [loop(), loop()];
  injectFault(listener.adapter, 'device-removed');
  await Promise.all(early);
  await loop();
  t.is(listener.state, 'failed');
});

test.serial('only the newest 256 events wait for a reader, besides the requests', async (t) => {
  const w = worldOf(t);
  const { listener, target } = await w.listener(SOFT);
  const { adapter } = listener;
  const client = w.id(SOFT);
  const connected = client.connect(target);
  await until(() => adapter.resources()['connection-request'] === 1);
  await turn();
  range(300).forEach(() => injectFault(adapter, 'address-changed'));
  // The client shares the adapter, so it gets each event when the listener does.
  const changes = client.events$.pipe(filter(({ type }) => type === 'address-changed'));
  await lastValueFrom(changes.pipe(take(300)));
  await Promise.all([(await w.request(listener)).accept(), connected]);
  t.is((await history(listener)).length, 256);
});

test.serial('adapterOptions reach the adapter, however it is selected', async (t) => {
  const w = worldOf(t);
  for (const [link, host] of [
    ['tcp', undefined],
    ['shm', w.host],
  ]) {
    const adapterOptions = { links: [link] };
    const { client, server, connected } = await w.knock(
      { ...SOFT, adapterOptions },
      { host: w.host },
      { host },
    );
    await Promise.all([server.accept(), connected]);
    t.is(client.endpoint.link, link);
    t.is(client.adapter, server.adapter);
    t.not(client.adapter, w.id(SOFT).adapter);
  }
  const unknown = w.id({ ...SOFT, adapterOptions: { lnks: [] } }).listen();
  await t.throwsAsync(unknown, { code: 'DAT_INVALID_PARAMETER', message: /lnks/ });
});

test.serial('an address in adapterOptions keeps a listener with no host on it', async (t) => {
  const id = worldOf(t).id({ ...SOFT, adapterOptions: { address: '127.0.0.2' } });
  await id.listen();
  t.deepEqual(id.sites, [{ adapter: 'soft', address: '127.0.0.2' }]);
});

test.serial('the provider gets the parameters of a connect and of an accept', async (t) => {
  const given = {};
  const provider = pluggedProvider(t, (device) => {
    const { createDomain } = device;
    return {
      createDomain() {
        const domain = createDomain.call(device);
        const { createQueuePair } = domain;
        domain.createQueuePair = (...args) => {
          const pair = createQueuePair.apply(domain, args);
          for (const name of ['connect', 'accept']) {
            const call = pair[name].bind(pair);
            pair[name] = (...terms) => ((given[name] = terms[2]), call(...terms));
          }
          return pair;
        };
        return domain;
      },
    };
  });
  provider.plug('plug0', '127.0.0.1');
  const connect = { retryCount: 1, rnrRetryCount: 2, ackTimeout: 30 };
  const accept = { retryCount: 4, rnrRetryCount: 0, ackTimeout: 60, typeOfService: 0x20 };
  const { server, connected } = await worldOf(t).knock({ adapter: 'plug0' }, connect);
  await Promise.all([server.accept(accept), connected]);
  t.like(given, { connect, accept });
});

test.serial('a failover is passed on, and closing an adapter closes its ids', async (t) => {
  const w = worldOf(t);
  const adapter = openAdapter('soft');
  const { listener, client } = await w.pair({ adapter });
  injectFault(adapter, 'address-changed');
  await nextEvent(listener, 'address-changed');
  adapter.close();
  await Promise.all([listener, client].map((id) => id.events$.forEach(() => undefined)));
  t.deepEqual([listener.isOpen, client.isOpen], [false, false]);
});

test.serial(
  'a group that fails or is lost, and a datagram endpoint that breaks, are reported',
  async (t) => {
    const joins = [];
    let stop;
    const provider = pluggedProvider(t, (device) => {
      const { createDomain } = device;
      return {
        createDomain() {
          const domain = createDomain.call(device);
          const { createQueuePair } = domain.datagrams;
          domain.datagrams.createQueuePair = (options, events) => {
            stop = () => events.ended(end('broken'));
            const join = (_group, _sendOnly, outcome) => (joins.push(outcome), { close() {} });
            return Object.assign(createQueuePair(options, events), { join });
          };
          return domain;
        },
      };
    });
    provider.plug('plug0', '127.0.0.2');
    const w = worldOf(t);
    const id = w.udp({ adapter: 'plug0' });
    const group = '239.255.0.7';
    await t.throwsAsync(id.join(group, { timeout: 1 }), { code: 'DAT_TIMEOUT_EXPIRED' });
    const refused = id.join(group);
    joins[1].failed(end('unreachable'));
    await t.throwsAsync(refused, { message: /239\.255\.0\.7 cannot be reached: injected/ });

    const joining = id.join(group);
    joins[2].succeeded({ address: group, queuePair: 0xffffff, qkey: 1 });
    const handle = await joining;
    joins[2].failed(end('unreachable'));
    await until(() => !handle.isOpen);

    const receive = failureOf(id.endpoint.receive(w.memory(id, 8)));
    stop();
    t.like(await receive, { status: 'flushed', reason: 'broken' });
    await until(() => id.state === 'failed');
    const failures = ['multicast-error', 'multicast-error'];
    t.deepEqual(await history(id), [
      ...failures,
      'multicast-join',
      'multicast-error',
      'disconnected',
    ]);
  },
);

test.serial(
  'an idle adapter is seldom turned while another has work, and still serves',
  async (t) => {
    const turns = { busy: 0, idle: 0 };
    const provider = pluggedProvider(t, (device) => {
      const { progress, attributes } = device;
      const name = attributes.address === '127.0.0.2' ? 'busy' : 'idle';
      // One turn in 32 has work, as in a ping-pong.
      const pretends = () => name === 'busy' && turns.busy < 32_000 && turns.busy % 32 === 0;
      return { progress: () => (turns[name]++, progress.call(device) || pretends()) };
    });
    provider.plug('busy', '127.0.0.2');
    provider.plug('idle', '127.0.0.3');
    const w = worldOf(t);
    const [adapter] = ['idle', 'busy'].map((name) =>
      w.keep(openAdapter(name, { progress: 'busy' })),
    );
    const holding = adapter.asyncEvents$.subscribe();
    await until(() => turns.busy > 32_000);
    holding.unsubscribe();
    t.true(turns.idle < turns.busy / 2, JSON.stringify(turns));
    const { client, server } = await w.pair({ adapter });
    await w.exchange(client, server);
  },
);

/** The provider's call that fails, how, and then the event, the reason and the step. */
for (const [call, failure, type, reason, step] of [
  ['resolveAddress', end('unreachable'), 'address-error', 'unreachable', 'address'],
  ['resolveAddress', undefined, 'address-error', 'timed-out', 'address'],
  ['resolveRoute', end('unreachable'), 'route-error', 'unreachable', 'route'],
  ['resolveRoute', undefined, 'route-error', 'timed-out', 'route'],
  ['connect', end('unreachable'), 'unreachable', 'unreachable'],
  ['connect', end('peer-rejected'), 'rejected', 'peer-rejected'],
  ['connect', end('non-peer-rejected', 'ECONNREFUSED'), 'rejected', 'non-peer-rejected'],
  ['connect', end('non-peer-rejected', 'EINVAL'), 'connect-error', 'non-peer-rejected'],
  ['connect', undefined, 'unreachable', 'timed-out'],
]) {
  const what = failure === undefined ? 'silence' : `${failure.cause?.code ?? reason}`;
  test.serial(`${what} in ${call} settles the attempt once, as ${type}`, async (t) => {
    const twice = (report) => failure && [0, 1].forEach(() => report(failure));
    const provider = pluggedProvider(t, (device) => {
      const createResolver = device.createResolver;
      const createDomain = device.createDomain;
      const broken = { [call]: (_, outcome) => twice(outcome.failed) };
      return {
        createResolver: (options) => Object.assign(createResolver.call(device, options), broken),
        createDomain() {
          const domain = createDomain.call(device);
          const { createQueuePair } = domain;
          domain.createQueuePair = (options, events) =>
            Object.assign(createQueuePair(options, events), {
              connect: () => twice((how) => events.ended(how)),
            });
          return domain;
        },
      };
    });
    provider.plug('plug0', '127.0.0.2');
    const id = worldOf(t).id({ adapter: 'plug0' });
    const before = ['resolveAddress', 'resolveRoute', 'connect'].indexOf(call);
    const target = { port: 1 };
    if (before > 0) await id.resolveAddress(target);
    if (before > 1) await id.resolveRoute();
    const options = { ...(before === 0 && target), timeout: failure ? undefined : 10 };
    const error = await t.throwsAsync(id.connect(options));
    t.deepEqual([error.reason, error.step, id.state], [reason, step, 'failed']);
    t.deepEqual((await history(id)).slice(before), [type]);
  });
}

test('a wildcard stands for active ports, and soft gives way to iWARP', (t) => {
  const adapter = (name, transport, ...ports) => ({
    name,
    transport,
    ports: ports.map(([state, ...addresses], index) => ({ number: index + 1, state, addresses })),
  });
  const roce = adapter(
    'roce',
    'roce',
    ['down', '192.0.2.1'],
    ['active', '192.0.2.2', '2001:db8::2'],
  );
  const iwarp = adapter('iwarp', 'iwarp', ['active', '127.0.0.1']);
  const soft = listAdapters().find(({ name }) => name === 'soft');
  const sites = (adapters, wildcard) =>
    expandWildcard(adapters, { portSpace: 'tcp', ...wildcard }).map((site) =>
      Object.values(site).join(' '),
    );
  t.deepEqual(sites([roce, soft], { host: '0.0.0.0' }), ['roce 2 192.0.2.2', 'soft 1 0.0.0.0']);
  t.deepEqual(sites([roce, soft], { adapter: 'roce' }), ['roce 2 192.0.2.2', 'roce 2 2001:db8::2']);
  t.deepEqual(sites([iwarp, soft], { host: '::', portSpace: 'udp' }), ['soft 1 ::']);
  // A copy of soft's entry, as a provider built on it may list, covers only its own addresses.
  t.deepEqual(sites([{ ...soft, name: 'copy' }], { host: '::' }), ['copy 1 127.0.0.1']);
  const beside = sites([iwarp, soft], { host: '::' });
  t.true(beside.includes('iwarp 1 127.0.0.1') && beside.includes('soft 1 ::1'));
  t.false(beside.includes('soft 1 127.0.0.1') || beside.includes('soft 1 ::'));
});
