/** What `soft` puts in UDP, seen from node:dgram, and what it does when datagrams pile up. */
import { on } from 'node:events';
import { readFileSync } from 'node:fs';
import test from 'ava';
import { open } from '../../dat/helpers.js';
import { until } from '../../helpers.js';
import { header, plainSocket, QKEY, words } from './plain-udp.js';
import { read, text } from './suite/world.js';
import { worldOf } from './world-of.js';

process.env.UDAPL_ADAPTER = 'soft';

test('a datagram is the documented header, then the payload', async (t) => {
  const { pz } = open(t);
  const ep = pz.createDatagramEndpoint();
  const plain = await plainSocket(t);
  const messages = on(plain.socket, 'message');
  const peer = { address: '127.0.0.1', queuePair: plain.port, qkey: 7 };
  await ep.send(pz.register(text('out')), peer, { immediate: 9 });
  const [bytes, from] = (await messages.next()).value;
  t.deepEqual(bytes, Buffer.concat([header(1), words(7, 9), text('out')]));
  t.is(from.port, ep.local.queuePair);

  const sink = pz.allocate(8);
  const arrival = ep.receive(sink);
  const future = Buffer.from('ud\x02\x00');
  for (const start of [future, header(0)]) {
    await plain.send([start, words(QKEY, 0), text(start === future ? 'later' : 'in')], from.port);
  }
  t.like(await arrival, { length: 2, sender: { queuePair: plain.port } });
  t.deepEqual([read(sink.bytes), ep.counters().drops], ['in', 1]);
});

test('a lookup is repeated until it gets an answer with its serial number', async (t) => {
  const plain = await plainSocket(t);
  const messages = on(plain.socket, 'message');
  const service = worldOf(t)
    .udp()
    .connect({ port: plain.port, privateData: text('hi') });
  const [first, from] = (await messages.next()).value;
  const serial = first.readUInt32BE(4);
  t.deepEqual(first, Buffer.concat([header(2), words(serial, 0, 0), text('hi')]));
  await plain.send([header(3), words((serial ^ 1) >>> 0, 5, 1111)], from.port);
  t.deepEqual((await messages.next()).value[0], first);
  await plain.send([header(3), words(serial, 5, 2222)], from.port);
  t.like((await service).handle.peer, { queuePair: 2222, qkey: 5 });
});

test('a lookup that is repeated is one request, and gets the same answer again', async (t) => {
  const w = worldOf(t);
  const { listener, target } = await w.listener({ portSpace: 'udp' });
  const plain = await plainSocket(t);
  const messages = on(plain.socket, 'message');
  const ask = () => plain.send([header(2), words(77, 0, 0)], target.port);
  await Promise.all([ask(), ask()]);
  const request = await w.request(listener);
  await request.accept();
  await ask();
  const answer = Buffer.concat([header(3), words(77, QKEY, request.endpoint.local.queuePair)]);
  for (let count = 0; count < 2; count++) t.deepEqual((await messages.next()).value[0], answer);
  t.is(listener.adapter.resources()['connection-request'], 0);
});

/** Sends the longest datagrams with no turn in between, as to a receiver whose thread is busy. */
function burst(t, maxReceives, count) {
  const { ia, pz } = open(t);
  const evd = ia.createEventDispatcher();
  const sender = pz.createDatagramEndpoint({ requests: evd });
  const receiver = pz.createDatagramEndpoint({ receives: evd, maxReceives });
  const memory = pz.allocate(sender.attributes.maxSize);
  for (let n = 0; n < maxReceives; n++) receiver.postReceive(memory);
  for (let n = 0; n < count; n++) sender.postSend(memory, receiver.local, { suppress: true });
  return () => receiver.counters();
}

test('the socket holds a datagram for each receive while the thread is busy', async (t) => {
  // A socket of the default size holds 25. The kernel's usual limit allows 46.
  const most = Number(readFileSync('/proc/sys/net/core/rmem_max', 'utf8'));
  const depth = Math.min(Math.floor(most / 4608) - 1, 200);
  const counters = burst(t, depth, depth);
  await until(() => counters().receives + counters().drops === depth);
  t.like(counters(), { receives: depth, drops: 0 });
});

test('every datagram that is dropped, by the kernel or for want of a receive, is counted', async (t) => {
  const counters = burst(t, 2, 100);
  t.true(counters().drops > 0);
  await until(() => counters().receives + counters().drops === 100);
  t.like(counters(), { receives: 2, drops: 98 });
});
