/** What the host's tools see: async contexts and diagnostics channels. */
import { AsyncLocalStorage, executionAsyncId } from 'node:async_hooks';
import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { setImmediate } from 'node:timers/promises';
import test from 'ava';
import { watchAdapters } from 'udapl';
import { getProvider, registerProvider } from 'udapl/provider';
import { connect, until } from '../helpers.js';
import { open, pair } from './helpers.js';

test.serial('subscribing turns on no promise hook', async (t) => {
  const { a } = await pair(t);
  const id = await new Promise((resolve) => {
    a.evd.events$.subscribe(() => void Promise.resolve().then(() => resolve(executionAsyncId())));
    a.ep.postReceive(a.lmr);
    a.ep.close();
  });
  t.is(id, 0);
});

test('every handler runs in the context in which it subscribed', async (t) => {
  const storage = new AsyncLocalStorage();
  const { ia, pz } = open(t);
  const seen = new Set();
  const note = (what, owner) => () => seen.add(`${what} of ${owner} in ${storage.getStore()}`);
  const cno = ia.createNotificationObject();
  const withAgent = ia.createNotificationObject();
  const dispatchers = [undefined, cno, withAgent].map((notificationObject) =>
    ia.createEventDispatcher({ notificationObject }),
  );
  const ep = pz.createEndpoint();
  const point = ia.listen();
  const streams = {
    dispatcher: dispatchers[0].events$,
    cno: cno.events$,
    state: ep.state$,
    requests: point.requests$,
  };
  const expected = ['agent of first in first'];
  const watching = [];
  for (const owner of ['first', 'second', undefined]) {
    storage.run(owner, () => {
      for (const [name, stream] of Object.entries(streams)) {
        stream.subscribe({ next: note(name, owner), complete: note(`${name} end`, owner) });
        expected.push(`${name} of ${owner} in ${owner}`, `${name} end of ${owner} in ${owner}`);
      }
      watching.push(watchAdapters().subscribe(note('adapters', owner)));
      expected.push(`adapters of ${owner} in ${owner}`);
    });
  }
  storage.run('first', () => (withAgent.agent = note('agent', 'first')));

  await storage.run('intruder', async () => {
    for (const dispatcher of dispatchers) dispatcher.post();
    registerProvider({ ...getProvider('soft'), name: 'none', list: () => [] })();
    await connect(ep, pz.createEndpoint());
    const attempt = pz.createEndpoint().connect({ port: point.port });
    await until(() => ia.resources()['connection-request'] > 0 && seen.size >= 16);
    ia.close();
    await t.throwsAsync(attempt);
  });
  await until(() => seen.size >= expected.length);
  for (const subscription of watching) subscription.unsubscribe();
  t.deepEqual([...seen].sort(), expected.sort());
});

function record(t, name, describe) {
  const seen = [];
  const listener = (message) => seen.push(describe(message));
  subscribe(name, listener);
  t.teardown(() => unsubscribe(name, listener));
  return seen;
}

test.serial('lifecycle events are published', async (t) => {
  const opened = record(t, 'udapl:open', ({ resource }) => resource);
  const closed = record(t, 'udapl:close', ({ resource }) => resource);
  const states = record(t, 'udapl:state', (message) => message);
  const faults = record(t, 'udapl:async-event', ({ event }) => event);

  const { ia, a, b } = await pair(t);
  const stale = b.lmr.remote();
  b.lmr.close();
  await t.throwsAsync(a.ep.write(a.lmr, stale), { code: 'DAT_DTO_ERR_REMOTE_ACCESS' });
  ia.close();
  await setImmediate();

  t.is(opened[0], ia);
  t.is(closed.at(-1), ia);
  t.is(closed.length, opened.length);
  t.true(opened.every((resource) => closed.includes(resource)));
  t.deepEqual(
    states.filter(({ endpoint }) => endpoint === a.ep).map(({ state }) => state),
    ['active-connection-pending', 'connected', 'disconnected'],
  );
  t.deepEqual(
    faults.filter(({ endpoint }) => endpoint === a.ep).map(({ type }) => type),
    ['endpoint-broken'],
  );
});
