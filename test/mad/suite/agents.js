import test from 'ava';
import { DatError as CoreError } from 'udapl';
import { DatError } from 'udapl/mad';
import { fakeDriver } from '../fake-driver.js';

const opening = (port) => [`open ${port}`, ...[1, 129, 4].map((c) => `register ${port}:${c}`)];
const OPENING = [1, 2, 3].flatMap(opening);
const undoing = (entries) =>
  entries
    .toReversed()
    .map((entry) => entry.replace('register', 'unregister').replace('open', 'close'));

test('every port gets agents, which are freed in reverse and only once', (t) => {
  const { log, open } = fakeDriver({ ports: [1, 2, 3] });
  const device = open();
  t.deepEqual(log.splice(0), OPENING);
  const service = device.serve({ managementClass: 9 });
  const serving = log.splice(0);
  t.deepEqual(serving, ['register 1:9', 'register 2:9', 'register 3:9']);
  t.true(device.isOpen && service.isOpen);
  device.close();
  t.false(device.isOpen || service.isOpen);
  device.close();
  service.close();
  t.deepEqual(log, undoing([...OPENING, ...serving]));
});

test('whichever step of opening fails, all before it are undone', (t) => {
  OPENING.forEach((step, index) => {
    const { log, open } = fakeDriver({ ports: [1, 2, 3], fails: (entry) => entry === step });
    t.throws(open, { message: new RegExp(step) });
    const done = OPENING.slice(0, index);
    t.deepEqual(log, [...done, ...undoing(done)]);
  });
});

test('a service that one port refuses is on none, and the device lives on', (t) => {
  const { log, open } = fakeDriver({ ports: [1, 2, 3], fails: (e) => e === 'register 3:9' });
  const device = open();
  log.length = 0;
  t.throws(() => device.serve({ managementClass: 9 }), {
    code: 'DAT_INSUFFICIENT_RESOURCES',
    message: /class 0x09 on fake0 port 3/,
  });
  t.deepEqual(log, ['register 1:9', 'register 2:9', 'unregister 2:9', 'unregister 1:9']);
  device.serve({ managementClass: 10 });
  t.throws(() => device.serve({ managementClass: 10, methods: [2, 3] }), {
    code: 'DAT_CONN_QUAL_IN_USE',
  });
  device.close();
});

test('closing fails open requests, without an unhandled rejection', async (t) => {
  const device = fakeDriver().open();
  const requests = Array.from({ length: 10 }, () => device.port().nodeInfo({ lid: 1 }));
  device.close();
  await t.throwsAsync(requests[0], { code: 'DAT_ABORT', message: /port 1 was closed/ });
  await t.throwsAsync(requests[9], { code: 'DAT_ABORT' });
  await t.throwsAsync(device.port().nodeInfo({ lid: 1 }), { code: 'DAT_INVALID_HANDLE' });
  t.throws(() => device.serve({ managementClass: 9 }), { code: 'DAT_INVALID_HANDLE' });
});

test('a port that fails takes its device with it', async (t) => {
  const { log, listeners, open } = fakeDriver({ ports: [1, 2] });
  const request = open().port(1).nodeInfo({ lid: 1 });
  const cause = new Error('EIO');
  listeners.get(2).failed(cause);
  t.is((await t.throwsAsync(request, { message: /has gone/ })).cause, cause);
  t.is(log.at(-1), 'close 1');
});

test('its errors are of the one class, which the entry point exports', (t) => {
  t.is(DatError, CoreError);
  t.throws(() => fakeDriver().open().port(2), { instanceOf: DatError });
});

test('bad arguments are refused by name, and nothing is sent', async (t) => {
  const { sent, open } = fakeDriver();
  const device = open();
  const port = device.port();
  const lid = { lid: 1 };
  const request = { managementClass: 9, attribute: 1 };
  const cases = [
    [/target must be an object/, () => port.nodeInfo(3)],
    [/lid must be/, () => port.nodeInfo({ lid: 0xc000 })],
    [/key of the target/, () => port.nodeInfo({ lid: 1, path: [] })],
    [/key of the target/, () => port.nodeInfo({ gid: '::1' })],
    [/at most 63/, () => port.nodeInfo({ path: Array(64).fill(1) })],
    [/port of path/, () => port.nodeInfo({ path: [0, 1] })],
    [/port must be/, () => port.portCounters(lid)],
    [/reset must be/, () => port.portCounters(lid, 1, { reset: 'no' })],
    [/timeout must be/, () => port.nodeInfo(lid, { timeout: 0 })],
    [/retries must be/, () => port.nodeInfo(lid, { retries: -1 })],
    [/signal must be/, () => port.nodeInfo(lid, { signal: {} })],
    [/'retry'/, () => port.nodeInfo(lid, { retry: 1 })],
    [/managementKey must be/, () => port.nodeInfo(lid, { managementKey: -1n })],
    [/gid must be/, () => port.request({ gid: 'host' }, request)],
    [/must be { lid } or { gid }/, () => port.request({ path: [] }, request)],
    [/at most 232/, () => port.request(lid, { ...request, data: new Uint8Array(233) })],
    [/that of a request/, () => port.request(lid, { ...request, method: 0x81 })],
    [/use send/, () => port.request(lid, { ...request, method: 3 })],
    [/managementClass/, () => port.send(lid, { attribute: 1 })],
    [/at least one/, () => device.serve({ managementClass: 9, methods: [] })],
    [/handler must be/, () => device.serve({ managementClass: 9, handler: 1 })],
    [/port of fake0 must be 1, not 2/, () => device.port(2)],
  ];
  for (const [message, call] of cases) {
    await t.throwsAsync(async () => call(), { code: 'DAT_INVALID_PARAMETER', message });
  }
  t.deepEqual(sent, []);
});
