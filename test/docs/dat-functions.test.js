/** Calls each row of dat-functions.md, and checks the differences that it states. */
import { randomUUID } from 'node:crypto';
import { readFileSync } from 'node:fs';
import test from 'ava';
import { firstValueFrom } from 'rxjs';
import { listAdapters, openAdapter } from 'udapl';
import { getProvider, registerProvider } from 'udapl/provider';
import { open, pair } from '../dat/helpers.js';
import { connect } from '../helpers.js';
import { read } from './markdown.js';

const covered = [];
const BUSY = { code: 'DAT_INVALID_STATE' };
const BAD = { code: 'DAT_INVALID_PARAMETER' };
const bytes = (text) => Buffer.from(text);
const text = (view, length) => Buffer.from(view.subarray(0, length)).toString();

/** `names` lists the functions, without their `dat_`. */
function rows(names, implementation) {
  covered.push(...names.split(' ').map((name) => `dat_${name}`));
  test.serial(names, implementation);
}

rows('registry_list_providers registry_add_provider registry_remove_provider', (t) => {
  const soft = getProvider('soft');
  const list = () => [{ ...soft.list()[0], name: 'mine0' }];
  const isListed = () => listAdapters().some(({ name }) => name === 'mine0');
  const remove = registerProvider({ ...soft, name: 'mine', list });
  t.true(isListed());
  remove();
  t.false(isListed());
});

rows('strerror set_consumer_context get_consumer_context get_handle_type', (t) => {
  const { ia, pz } = open(t);
  t.throws(() => pz.allocate(0), { ...BAD, message: /^size must be/ });
  pz.context = ia;
  t.like(pz, { context: ia, kind: 'protection-zone' });
  t.is(ia.listen({ endpoint: pz.createEndpoint() }).kind, ia.listen().kind);
});

rows('ia_open ia_openv ia_query ia_close ib_open_query ib_close_query', (t) => {
  const ia = openAdapter('soft');
  const evd = ia.createEventDispatcher({ streams: ['async'] });
  t.like(ia, { attributes: { name: 'soft' }, asyncDispatcher: { streams: ['async'] } });
  t.throws(() => ia.close({ graceful: true }), BUSY);
  ia.close();
  t.false(evd.isOpen);
  t.notThrows(() => ia.close());
});

rows('pz_create pz_query pz_free', (t) => {
  const { ia, pz } = open(t);
  const lmr = pz.allocate(1);
  t.is(pz.adapter, ia);
  t.throws(() => pz.close(), BUSY);
  lmr.close();
  pz.close();
  t.false(pz.isOpen);
});

rows('evd_create evd_query evd_resize', (t) => {
  const { ia, pz } = open(t);
  const streams = ['dto', 'connection', 'async'];
  const evd = ia.createEventDispatcher({ streams, capacity: 4 });
  t.like(evd, { streams, capacity: 4, enabled: true, waitable: true });
  pz.createEndpoint({ requests: evd, maxRequests: 100 });
  t.true(evd.capacity >= 100);
  t.throws(() => evd.resize(99), BUSY);
  evd.resize(1000);
  t.is(evd.capacity, 1000);
});

rows('evd_post_se evd_wait evd_dequeue evd_free', async (t) => {
  const evd = open(t).ia.createEventDispatcher();
  t.is(evd.dequeue(), undefined);
  const waiting = evd.wait({ threshold: 2 });
  for (const data of ['first', 'second']) evd.post(data);
  t.like([await waiting, evd], [{ data: 'first' }, { length: 1 }]);
  evd.close();
  t.is(evd.dequeue().data, 'second');
});

rows('evd_set_unwaitable evd_clear_unwaitable', async (t) => {
  const evd = open(t).ia.createEventDispatcher();
  const waiting = evd.wait();
  evd.waitable = false;
  await t.throwsAsync(waiting, BUSY);
  evd.waitable = true;
  await t.throwsAsync(evd.wait({ timeout: 0 }), { code: 'DAT_TIMEOUT_EXPIRED' });
});

rows('evd_modify_cno evd_enable evd_disable cno_wait cno_trigger cno_free', async (t) => {
  const { ia } = open(t);
  const evd = ia.createEventDispatcher();
  const cno = ia.createNotificationObject();
  evd.enabled = false;
  evd.notificationObject = cno;
  evd.post();
  await t.throwsAsync(cno.wait({ timeout: 0 }), { code: 'DAT_TIMEOUT_EXPIRED' });
  evd.enabled = true;
  t.is(await cno.wait(), evd);
  t.is(cno.lastTriggered, evd);
  t.throws(() => cno.close(), BUSY);
  evd.notificationObject = undefined;
  const waiting = cno.wait();
  cno.close();
  await t.throwsAsync(waiting, { code: 'DAT_ABORT' });
});

rows('cno_create cno_modify_agent cno_query cno_fd_create', async (t) => {
  const { ia } = open(t);
  let called;
  const agent = (dispatcher) => called(dispatcher);
  const cno = ia.createNotificationObject({ agent });
  const evd = ia.createEventDispatcher({ notificationObject: cno });
  const isRaised = () =>
    /eventfd-count: +[1-9]/.test(readFileSync(`/proc/self/fdinfo/${cno.descriptor}`, 'utf8'));
  t.false(isRaised());
  for (const round of ['first', 'again']) {
    evd.post();
    t.is(await new Promise((resolve) => (called = resolve)), evd, round);
  }
  t.true(isRaised());
  t.is(cno.agent, agent);
  cno.agent = undefined;
  t.is(cno.agent, undefined);
});

rows('lmr_create lmr_query lmr_sync_rdma_read lmr_sync_rdma_write lmr_free', (t) => {
  const { ia, pz } = open(t);
  const cookie = randomUUID();
  pz.allocateShared(cookie, 4).bytes.set(bytes('same'));
  t.is(text(pz.allocateShared(cookie, 4).bytes), 'same');
  const zone = ia.createProtectionZone();
  const access = ['remote-read'];
  const lmr = zone.register(pz.register(bytes('mine')), { access, zeroBased: true });
  t.like(lmr, { zone, access, length: 4 });
  t.like([text(lmr.bytes), lmr.remote()], ['mine', { address: 0n }]);
  lmr.sync(0, 4);
  t.throws(() => lmr.sync(1, 4), BAD);
  const ep = zone.createEndpoint();
  void ep.receive(lmr);
  t.throws(() => lmr.close(), BUSY);
  ep.close();
  lmr.close();
});

rows('rmr_create rmr_bind rmr_query rmr_free ep_post_rdma_read_to_rmr', async (t) => {
  const { ia, pz, a, b } = await pair(t);
  const evd = ia.createEventDispatcher();
  const ep = pz.createEndpoint({ requests: evd });
  const peer = pz.createEndpoint();
  await connect(ep, peer);
  const rmr = pz.createRemoteRegion();
  t.throws(() => rmr.postBind(ep, a.lmr.segment(0, 0)), BAD);
  const remote = rmr.postBind(ep, a.lmr.segment(8, 4), { access: ['remote-read'] });
  t.like(await evd.wait(), { operation: 'bind', status: 'success' });
  t.like(rmr, { zone: pz, endpoint: undefined, binding: { remote: { key: remote.key } } });
  t.is(remote.address, a.lmr.remote(8).address);
  b.lmr.bytes.set(bytes('sink'));
  ep.postRead(rmr.binding.segment, b.lmr.remote());
  await evd.wait();
  t.is(text(a.lmr.segment(8, 4).bytes), 'sink');
  rmr.postUnbind(ep);
  await evd.wait();
  await t.throwsAsync(peer.read(b.lmr.segment(0, 4), remote), { message: /remote|refused/ });
  rmr.close();
});

rows('rmr_create_for_ep ep_post_send_with_invalidate', async (t) => {
  const { pz, a, b } = await pair(t);
  const rmr = pz.createRemoteRegion({ endpoint: b.ep });
  const remote = await rmr.bind(b.ep, b.lmr);
  b.ep.postReceive([]);
  a.ep.postSend([], { invalidate: remote });
  t.like(await b.evd.wait(), { invalidatedKey: remote.key });
  t.is(rmr.binding, undefined);
});

rows('ep_create ep_modify ep_query ep_get_status ep_free', (t) => {
  const { ia, pz } = open(t);
  const receives = ia.createEventDispatcher();
  const ep = pz.createEndpoint({ receives });
  ep.postReceive([], { cookie: ia });
  ep.modify({ maxRequests: 7 });
  t.like(ep, { zone: pz, attributes: { maxRequests: 7 }, attachments: { receives } });
  t.like(ep.status(), { state: 'unconnected', requests: 0, receives: 1 });
  ep.close();
  t.like(receives.dequeue(), { status: 'flushed', cookie: ia });
});

rows('ep_connect ep_common_connect ep_dup_connect psp_create_any', async (t) => {
  const { ia, pz } = open(t);
  const psp = ia.listen({ createEndpoints: { zone: pz } });
  const accepted = [];
  psp.requests$.subscribe((request) => accepted.push(request.accept()));
  const first = pz.createEndpoint();
  const second = pz.createEndpoint();
  await first.connect({ host: 'localhost', port: psp.port, typeOfService: 8 });
  await second.connectLike(first);
  t.deepEqual(second.remote, first.remote);
  const { endpoint } = await accepted[0];
  t.deepEqual(endpoint.remote, first.local);
  await t.throwsAsync(pz.createEndpoint().connectLike(endpoint), BUSY);
});

rows('ep_post_send ep_post_recv ep_disconnect ep_reset', async (t) => {
  const { pz, a, b } = await pair(t);
  a.ep.postSend(pz.register(bytes('last')));
  const disconnected = a.ep.disconnect();
  b.ep.postReceive(b.lmr);
  t.is(text(b.lmr.bytes, (await b.evd.wait()).length), 'last');
  t.is(await disconnected, 'disconnected');
  a.ep.reset();
  t.like([a.ep, a.evd.dequeue()], [{ state: 'unconnected' }, { status: 'success' }]);
});

rows('ep_post_rdma_write ep_post_rdma_read ib_post_rdma_write_immed', async (t) => {
  const { pz, a, b } = await pair(t);
  b.ep.postReceive([]);
  a.ep.postWrite(pz.register(bytes('over')), b.lmr.remote());
  a.ep.postWrite(pz.register(bytes('here')), b.lmr.remote(4), { immediate: 7 });
  a.ep.postRead(a.lmr.segment(0, 6), b.lmr.remote());
  t.like(await b.evd.wait(), { written: true, immediate: 7 });
  await a.evd.wait({ threshold: 3 });
  t.is(text(a.lmr.bytes, 7), 'overhe\0');
  t.throws(() => a.ep.postRead(a.lmr, b.lmr.remote(1)), { code: 'DAT_LENGTH_ERROR' });
});

rows('ib_post_fetch_and_add ib_post_cmp_and_swap', async (t) => {
  const { pz, a } = await pair(t);
  const words = BigUint64Array.of(40n, 0n, 0n);
  const lmr = pz.register(words, { access: ['remote-atomic'] });
  a.ep.postFetchAdd(lmr.segment(8, 8), lmr.remote(), 2);
  a.ep.postCompareSwap(lmr.segment(16, 8), lmr.remote(), 42, 9);
  await a.evd.wait({ threshold: 2 });
  t.deepEqual([...words], [9n, 40n, 42n]);
});

rows('psp_create psp_query psp_free csp_create csp_query csp_free', async (t) => {
  const { ia, pz } = open(t);
  const requests = ia.createEventDispatcher();
  const psp = ia.listen({ host: '127.0.0.1', requests });
  t.like(psp, {
    address: '127.0.0.1',
    local: { address: '127.0.0.1', port: psp.port },
    requests,
    endpoint: undefined,
  });
  t.throws(() => ia.listen({ port: psp.port }), { code: 'DAT_CONN_QUAL_IN_USE' });
  const connected = pz.createEndpoint().connect({ port: psp.port });
  const { request } = await requests.wait();
  psp.close();
  await Promise.all([request.accept(pz.createEndpoint()), connected]);
});

rows('rsp_create rsp_query rsp_free cr_handoff cr_accept', async (t) => {
  const { ia, pz } = open(t);
  const endpoint = pz.createEndpoint();
  const client = pz.createEndpoint();
  ia.listen({ endpoint }).close();
  const psp = ia.listen();
  const rsp = ia.listen({ endpoint });
  t.like(rsp, { endpoint: { state: 'reserved' } });
  const connected = client.connect({ port: psp.port });
  (await firstValueFrom(psp.requests$)).handOff(rsp);
  const request = await firstValueFrom(rsp.requests$);
  t.is(request.endpoint, endpoint);
  await request.accept(endpoint, { privateData: bytes('yes') });
  t.is(text((await connected).privateData), 'yes');
});

rows('cr_query cr_reject', async (t) => {
  const { ia, pz } = open(t);
  const psp = ia.listen();
  const connected = pz.createEndpoint().connect({ port: psp.port, privateData: bytes('may I') });
  const request = await firstValueFrom(psp.requests$);
  t.deepEqual([request.remote.address, text(request.privateData)], ['127.0.0.1', 'may I']);
  request.reject({ privateData: bytes('no') });
  t.is(text((await t.throwsAsync(connected)).privateData), 'no');
});

rows('srq_create srq_post_recv srq_query srq_resize srq_set_lw srq_free', async (t) => {
  const { ia, pz } = open(t);
  const srq = pz.createSharedReceiveQueue({ maxReceives: 2, maxSegments: 2, lowWatermark: 1 });
  srq.postReceive([]);
  srq.resize(5);
  t.like(srq, { maxReceives: 5, length: 1, receivesAvailable: 4, lowWatermark: 1 });
  srq.setLowWatermark(2);
  t.like(await ia.asyncDispatcher.wait(), { type: 'low-watermark', queue: srq });
  srq.close();
  t.false(srq.isOpen);
});

rows('ep_create_with_srq ep_recv_query ep_set_watermark', async (t) => {
  const { ia, pz } = open(t);
  const sharedQueue = pz.createSharedReceiveQueue();
  const receives = ia.createEventDispatcher();
  const client = pz.createEndpoint();
  const server = pz.createEndpoint({ sharedQueue, receives });
  t.throws(() => client.setWatermarks({ soft: 0 }), BUSY);
  server.setWatermarks({ soft: 0 });
  sharedQueue.postReceive([]);
  await connect(client, server);
  await client.send([]);
  t.like(await ia.asyncDispatcher.wait(), { type: 'high-watermark', endpoint: server });
  t.is(server.status().heldReceives, 1);
  receives.dequeue();
  t.is(server.status().heldReceives, 0);
});

rows('ib_post_send_ud ib_post_recv_ud ib_ud_ah_free ib_ud_cm_free', async (t) => {
  const { ia, pz } = open(t);
  const [receives, requests] = [0, 1].map(() =>
    ia.createEventDispatcher({ streams: ['datagram'] }),
  );
  const service = pz.createDatagramEndpoint({ receives });
  const psp = ia.listen({ portSpace: 'udp' });
  psp.requests$.subscribe((request) => request.answer(service));
  const route = ia.createRoute({ portSpace: 'udp' });
  await route.resolveAddress({ port: psp.port });
  await route.resolveRoute();
  const handle = pz.createAddressHandle((await route.lookup()).peer);
  t.false(route.isOpen);
  const inbox = pz.allocate(64);
  service.postReceive(inbox);
  pz.createDatagramEndpoint({ requests }).postSend(pz.register(bytes('gram')), handle);
  t.is(text(inbox.bytes, (await receives.wait()).length), 'gram');
  handle.close();
  t.is(ia.resources()['address-handle'], 0);
});

rows('ib_query_counters ib_print_counters ib_start_counter ib_stop_counter', async (t) => {
  const { ia, a, b } = await pair(t);
  const before = ia.counters();
  a.ep.postWrite(a.lmr, b.lmr.remote());
  await a.evd.wait();
  await Promise.all([a.ep.disconnect(), b.ep.closed]);
  t.like([a.ep.counters(), a.evd.counters()], [{ bytesWritten: 4096 }, { events: 1 }]);
  t.is(ia.counters().disconnected - before.disconnected, 2);
});

test('every function that the page maps is called here', (t) => {
  const [mapped] = read('docs/dat-functions.md').split('## Left out');
  t.deepEqual(covered.sort(), mapped.match(/(?<=^\|[^|]*`)dat_\w+/gm).sort());
});
