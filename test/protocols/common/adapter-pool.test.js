import test from 'ava';
import { openAdapter } from 'udapl';
import { injectFault } from 'udapl/testing';
import { checkAdapterChoice } from '../../../dist/protocols/common/adapter-choice.js';
import { AdapterPool, isDeviceLoss } from '../../../dist/protocols/common/adapter-pool.js';
import { range, until } from '../../helpers.js';

const soft = (adapterOptions) => checkAdapterChoice({ adapter: 'soft', adapterOptions });

test('users of one choice share an adapter, which closes with the last', (t) => {
  const pool = new AdapterPool();
  const first = pool.acquire(soft());
  const second = pool.acquire(soft({}));
  const other = pool.acquire(soft({ links: ['tcp'] }));
  t.is(second, first);
  t.not(other.adapter, first.adapter);
  first.release();
  t.true(first.adapter.isOpen);
  second.release();
  t.deepEqual([first.adapter.isOpen, other.adapter.isOpen], [false, true]);
  other.release();
});

test("the application's adapter is left open, with nothing of the pool's on it", (t) => {
  const adapter = openAdapter('soft');
  const before = adapter.resources();
  const shared = new AdapterPool().acquire(checkAdapterChoice({ adapter }));
  t.deepEqual(adapter.resources(), before);
  t.is(shared.zone.adapter, adapter);
  shared.release();
  t.true(adapter.isOpen);
  t.deepEqual(adapter.resources(), before);
  adapter.close({ graceful: true });
});

test("a graceful pool closes its adapter after the application's last object", async (t) => {
  const shared = new AdapterPool('graceful').acquire(soft());
  const region = shared.zone.allocate(64);
  shared.release();
  t.true(region.isOpen);
  region.close();
  await until(() => !shared.adapter.isOpen);
});

test('a lost device is reported to its users, and opened anew for the next', async (t) => {
  const pool = new AdapterPool();
  const lost = pool.acquire(soft());
  const events = [];
  lost.observe(lost.adapter, (event) => events.push(event));
  injectFault(lost.adapter, 'device-removed');
  await until(() => events.some(isDeviceLoss));
  const fresh = pool.acquire(soft());
  t.not(fresh.adapter, lost.adapter);
  lost.release();
  t.is(pool.acquire(soft()), fresh);
  fresh.release();
  fresh.release();
  t.deepEqual([lost.adapter.isOpen, fresh.adapter.isOpen], [false, false]);
});

test("a device's loss is not pushed out by the events of its many endpoints", async (t) => {
  const shared = new AdapterPool().acquire(soft());
  t.teardown(() => shared.release());
  const last = range(300)
    .map(() => shared.zone.createEndpoint({ maxRequests: 1, maxReceives: 1 }))
    .at(-1);
  const types = [];
  for (const each of [shared.adapter, last]) shared.observe(each, ({ type }) => types.push(type));
  injectFault(shared.adapter, 'device-removed');
  await until(() => types.includes('endpoint-broken'));
  t.is(types[0], 'device-removed');
});

test('an address leads to the adapter that has it', (t) => {
  const pool = new AdapterPool();
  const all = [
    pool.acquire(soft()),
    ...range(2).map(() => pool.acquireOwnerOf('127.0.0.1', {}, 'id')),
  ];
  t.is(new Set(all).size, 1);
  for (const shared of all) shared.release();
  t.false(all[0].adapter.isOpen);
});

test('a wrong choice is refused by name', (t) => {
  const adapter = openAdapter('soft');
  t.teardown(() => adapter.close());
  const refused = (options, message) =>
    t.throws(() => checkAdapterChoice(options), { code: 'DAT_INVALID_PARAMETER', message });
  refused({ adapter: 7 }, /^adapter must be a name or an interface adapter/);
  refused({ adapter, adapterOptions: {} }, /^adapterOptions cannot change an adapter that is open/);
});
