/** What takes more than one device, or a real fault. These change the machine, so they run last. */
import assert from 'node:assert/strict';
import { watchAdapters } from 'udapl';
import { failureOf, until } from '../../helpers.js';
import { history } from '../../protocols/cm/suite/world.js';
import { DEVICES, shell } from '../verbs/support.js';
import { onPeer } from './peer.js';

const add = (name) =>
  shell(`rdma link add ${name} type ${DEVICES[name].type} netdev ${DEVICES[name].link}`);

/** A wildcard listener that accepts everyone, and a way to try it through each adapter. */
async function wildcard(w, portSpace = 'tcp') {
  const { listener, target } = await w.listener({ portSpace }, { host: '0.0.0.0' });
  const events = [];
  listener.events$.subscribe((event) => {
    events.push(event);
    if (event.type === 'connect-request') void w.adopt(event.request).accept();
  });
  const hearsAt = (name) => listener.sites.some(({ adapter }) => adapter === name);
  const visit = async (name, host = DEVICES[name].address) => {
    const client = w.id({ portSpace, adapter: name === 'soft' ? name : undefined });
    await client.connect({ ...target, host });
    const { request: server } = events.findLast(({ type }) => type === 'connect-request');
    assert.deepEqual([client.route.adapter, server.route.adapter], [name, name]);
    await until(() => server.state === 'connected');
    if (portSpace === 'tcp') await w.exchange(client, server);
    return { client, server };
  };
  return { listener, port: target.port, events, hearsAt, visit };
}

export default {
  async 'a host that is absent, or that no RDMA device reaches, is an address error'(w) {
    await shell('ip address add 203.0.113.1/32 dev lo');
    for (const [options, reason, message] of [
      [{ host: DEVICES.rxe0.absent, timeout: 500 }, 'timed-out', /within 500 ms/],
      [{ host: '203.0.113.1' }, 'unreachable', /No RDMA device has .* adapter 'soft'/],
      [{ host: '203.0.113.2' }, 'unreachable', /no route/],
    ]) {
      const id = w.id();
      await assert.rejects(id.connect({ ...options, port: 1 }), {
        reason,
        step: 'address',
        message,
      });
      assert.deepEqual(await history(id), ['address-error']);
    }
    await shell('ip address delete 203.0.113.1/32 dev lo');
  },

  async 'iWARP has no datagrams, and a wildcard leaves it out'(w) {
    const { address: host } = DEVICES.siw0;
    await assert.rejects(w.udp().bind({ host }), { code: 'DAT_MODEL_NOT_SUPPORTED' });
    const { listener } = await wildcard(w, 'udp');
    assert.deepEqual(
      listener.sites.map(({ adapter }) => adapter),
      ['rxe0', 'soft'],
    );
  },

  async 'soft carries a group to another interface only when told to'(w) {
    const group = w.group();
    const ids = [];
    for (const name of ['iwarp0', 'iwarp0', undefined]) {
      const id = w.udp({ adapter: 'soft' });
      if (name) await id.bind({ interface: name });
      const handle = await id.join(group);
      ids.push({ id, handle, arrival: id.endpoint.receive(w.memory(id, 8)) });
    }
    const [named, neighbour, local] = ids;
    await named.id.endpoint.send(w.memory(named.id, 'a'), named.handle);
    assert.equal((await neighbour.arrival).sender.address, DEVICES.siw0.address);
    await local.id.endpoint.send(w.memory(local.id, 'bb'), local.handle);
    assert.equal((await local.arrival).sender.address, '127.0.0.1');
  },

  async 'soft carries an IPv6 group, which RoCE refuses'(w) {
    const id = w.udp({ adapter: 'soft' });
    const group = 'ff05::1234';
    await id.bind({ host: '2001:db8::1' });
    const handle = await id.join(group);
    const memory = w.memory(id, 8);
    const [{ sender }] = await Promise.all([
      id.endpoint.receive(memory),
      id.endpoint.send(memory, handle),
    ]);
    assert.equal(sender.address, '2001:db8::1');

    const roce = w.udp();
    await roce.bind({ host: '2001:db8::1' });
    await assert.rejects(roce.join(group), { reason: 'unreachable' });
    assert.deepEqual(await history(roce), ['multicast-error']);
  },

  async 'a wildcard listener follows an address that comes and goes'(w) {
    const { listener, visit } = await wildcard(w);
    const has = () =>
      listener.sites.some((site) => site.adapter === 'rxe0' && site.address === '192.0.2.9');
    await shell('ip address add 192.0.2.9/24 dev roce0');
    await until(has);
    await visit('rxe0', '192.0.2.9');
    await shell('ip address delete 192.0.2.9/24 dev roce0');
    await until(() => !has());
  },

  async 'a wildcard listener survives rdma link delete, and takes in what is added'(w) {
    const lists = [];
    const watch = watchAdapters().subscribe((all) =>
      lists.push(all.map(({ name }) => name).join()),
    );
    const tcp = await wildcard(w);
    const udp = await wildcard(w, 'udp');
    const fixed = await w.listener();
    const old = await tcp.visit('rxe0');
    const survivor = await tcp.visit('siw0');
    const datagrams = await w.socket();
    await datagrams.join(w.group());
    const receive = failureOf(datagrams.endpoint.receive(w.memory(datagrams, 8)));

    await shell('rdma link delete rxe0');
    await until(() => !tcp.hearsAt('rxe0') && lists.includes('siw0,soft'));
    assert.equal((await receive).status, 'flushed');
    for (const id of [old.client, old.server, fixed.listener, datagrams]) {
      assert.deepEqual([id.state, id.error.reason], ['failed', 'broken']);
      assert.equal((await history(id)).at(-1), 'device-removed');
    }
    await w.exchange(survivor.client, survivor.server);
    await tcp.visit('siw0');

    // This time the thread is busy when the device goes, and finds its timers due first.
    const deleted = shell('rdma link delete siw0');
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 1500);
    await deleted;
    await until(() => tcp.listener.sites.some(({ address }) => address === '0.0.0.0'));
    await tcp.visit('soft', '127.0.0.1');

    for (const name of ['siw0', 'rxe0']) await add(name);
    await until(() => tcp.hearsAt('rxe0') && tcp.hearsAt('siw0') && udp.hearsAt('rxe0'));
    await tcp.visit('siw0');
    await tcp.visit('soft', '127.0.0.1');
    await tcp.visit('rxe0');
    await udp.visit('rxe0');
    const stranger = onPeer(`ucmatose -s ${w.host} -p ${tcp.port} -C 0`);
    const isStranger = ({ request }) =>
      request?.remote.address === '192.0.2.2' && request.state === 'connected';
    await until(() => tcp.events.some(isStranger));
    await tcp.events.find(isStranger).request.disconnect();
    await stranger;

    const ofRxe = tcp.events.filter(({ adapter }) => adapter === 'rxe0').map(({ type }) => type);
    assert.deepEqual([ofRxe[0], ofRxe.at(-1)], ['listen-ended', 'listen-started']);
    assert.deepEqual([lists[0], lists.at(-1)], ['rxe0,siw0,soft', 'rxe0,siw0,soft']);
    assert.equal(tcp.listener.state, 'listening');
    watch.unsubscribe();
  },
};
