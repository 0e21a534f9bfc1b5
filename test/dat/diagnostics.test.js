import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { setImmediate } from 'node:timers/promises';
import test from 'ava';
import { pair } from './helpers.js';

function record(t, name, describe) {
  const seen = [];
  const listener = (message) => seen.push(describe(message));
  subscribe(name, listener);
  t.teardown(() => unsubscribe(name, listener));
  return seen;
}

test('lifecycle events are published', async (t) => {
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
