import { getEventListeners } from 'node:events';
import { setImmediate as turn } from 'node:timers/promises';
import test from 'ava';
import { replyTo, setUp } from '../fake-driver.js';

const PATIENT = { timeout: 600_000 };
const named = (sent, text) => replyTo(sent, { attribute: Buffer.from(text) });
const idOf = ({ bytes }) => bytes.readUInt32BE(12);

test('a directed request has its route and key where the specification puts them', (t) => {
  const { port, sent } = setUp(t);
  port.portInfo({ path: [1, 35] }, 7, { managementKey: 0x1122334455667788n });
  const [{ to, bytes }] = sent;
  t.deepEqual(to, { lid: 0xffff, queuePair: 0 });
  t.is(bytes.toString('hex', 0, 8), '0181010100000002');
  t.is(bytes.toString('hex', 16, 36), '00150000000000071122334455667788ffffffff');
  t.is(bytes.toString('hex', 128, 132), '00012300');
});

test('replies are matched by transaction id and class, in any order', async (t) => {
  const { port, sent, deliver } = setUp(t);
  const answers = [1, 2, 3].map((lid) => port.nodeDescription({ lid }, PATIENT));
  deliver(named(sent[0], 'wrong class').fill(4, 1, 2));
  deliver(named(sent[0], 'wrong id').fill(~sent[0].bytes[12], 12, 13));
  for (const index of [2, 0, 1]) deliver(named(sent[index], `node ${index}`));
  deliver(named(sent[0], 'duplicate'));
  t.deepEqual(await Promise.all(answers), ['node 0', 'node 1', 'node 2']);
});

test('a request that comes back is sent again under the same id, until its tries end', async (t) => {
  const { port, sent, deliver } = setUp(t);
  const answer = port.nodeInfo({ lid: 5 }, { ...PATIENT, retries: 2 });
  for (const index of [0, 1, 2]) deliver(sent[index].bytes.subarray(0, 24), { timedOut: true });
  await t.throwsAsync(answer, { code: 'DAT_TIMEOUT_EXPIRED', message: /LID 5.*3 tries/ });
  t.deepEqual(sent.map(idOf), Array(3).fill(idOf(sent[0])));
});

test('a request that never comes back times out too, with a new id for each try', async (t) => {
  const { port, sent } = setUp(t);
  const answer = port.nodeInfo({ lid: 5 }, { timeout: 1, retries: 1 });
  await t.throwsAsync(answer, { code: 'DAT_TIMEOUT_EXPIRED' });
  t.is(new Set(sent.map(idOf)).size, 2);
});

test.serial('a reply that waited for a busy thread is not a timeout', async (t) => {
  const { port, sent, deliver } = setUp(t);
  const { port1, port2 } = new MessageChannel();
  port2.once('message', () => deliver(named(sent[0], 'in time')));
  // After an immediate the event loop runs its timers before it polls for the message.
  await turn();
  const answer = port.nodeDescription({ lid: 5 }, { timeout: 1, retries: 0 });
  port1.postMessage('readable');
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 100);
  t.is(await answer, 'in time');
});

test('a busy node is asked again, and each refusal has its own error', async (t) => {
  const statuses = [];
  const { port } = setUp(t, { respond: (sent) => replyTo(sent, { status: statuses.shift() }) });
  const ask = (...replies) => {
    statuses.push(...replies);
    return port.nodeDescription({ path: [] }, { timeout: 1, retries: 1 });
  };
  t.is(await ask(1, 0), '');
  await t.throwsAsync(ask(1, 1), { code: 'DAT_INSUFFICIENT_RESOURCES', message: /busy/ });
  await t.throwsAsync(ask(0x0c), { code: 'DAT_MODEL_NOT_SUPPORTED' });
  await t.throwsAsync(ask(0x100), { code: 'DAT_DTO_ERR_REMOTE_RESPONDER', message: /0x0100/ });
});

test('a reply with another attribute is not decoded', async (t) => {
  const { port } = setUp(t, { respond: (sent) => replyTo(sent).fill(0x15, 17, 18) });
  await t.throwsAsync(port.nodeInfo({ lid: 1 }), { code: 'DAT_DTO_ERR_BAD_RESPONSE' });
});

test('the last extended counter, which ibsim leaves at zero, is read', async (t) => {
  const attribute = Buffer.alloc(72).fill(0xff, 64);
  const { port } = setUp(t, { respond: (sent) => replyTo(sent, { attribute }) });
  const { multicastPacketsReceived, ...others } = await port.extendedPortCounters({ lid: 1 }, 1);
  t.is(multicastPacketsReceived, 2n ** 64n - 1n);
  t.deepEqual(Object.values(others), Array(7).fill(0n));
});

test('four requests are in flight, the rest wait in order, and the queue is bounded', async (t) => {
  const { port, sent, deliver } = setUp(t);
  const lids = Array.from({ length: 4100 }, (_, index) => index + 1);
  const answers = lids.map((lid) => port.nodeDescription({ lid }, PATIENT));
  t.is(sent.length, 4);
  await t.throwsAsync(port.nodeInfo({ lid: 1 }), { code: 'DAT_INSUFFICIENT_RESOURCES' });
  for (const each of sent) deliver(named(each, `${each.to.lid}`));
  t.deepEqual((await Promise.all(answers)).map(Number), lids);
  t.true(sent.every(({ to }, index) => to.lid === lids[index]));
});

test('a signal ends its requests, makes room for others, and keeps no listener', async (t) => {
  const { port, sent, deliver } = setUp(t);
  const controller = new AbortController();
  const options = { ...PATIENT, signal: controller.signal };
  const doomed = Array.from({ length: 20 }, () => port.nodeInfo({ lid: 1 }, options));
  const other = port.nodeDescription({ lid: 2 }, PATIENT);
  controller.abort('enough');
  doomed.push(port.nodeInfo({ lid: 1 }, options));
  for (const { reason } of await Promise.allSettled(doomed)) {
    t.like(reason, { code: 'DAT_ABORT', cause: 'enough' });
  }
  t.is(sent.length, 5);
  deliver(named(sent[4], 'served'));
  t.is(await other, 'served');
  t.deepEqual(getEventListeners(controller.signal, 'abort'), []);
});

test('a send that the system refuses fails only its own request', async (t) => {
  let refusals = 5;
  const fails = (entry) => entry === 'send' && refusals-- > 0;
  const { port } = setUp(t, { fails, respond: replyTo });
  const answers = Array.from({ length: 6 }, () => port.nodeDescription({ lid: 1 }));
  t.deepEqual(
    (await Promise.allSettled(answers)).map(({ reason }) => reason?.cause.code),
    [...Array(5).fill('EINVAL'), undefined],
  );
});
