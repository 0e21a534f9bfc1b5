/** Programs on `udapl/cm` against those of Debian's rdmacm-utils, which run on host 2. */
import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';
import { RemoteSegment } from 'udapl';
import { read } from '../../protocols/cm/suite/world.js';
import { dial, onPeer } from './peer.js';

const HERE = '192.0.2.1';
const THERE = '192.0.2.2';
const HERE6 = '2001:db8::1';
const THERE6 = '2001:db8::2';
/** udaddy has no option for it. */
const UDADDY_PORT = 7174;
const COUNT = 10;
const SIZE = 1000;
const TRAFFIC = `-C ${COUNT} -S ${SIZE}`;

const times = (count, make) => Promise.all(Array.from({ length: count }, make));

/** Posts the receives for one run of a C program, and checks what they get. */
async function hearAll(w, id) {
  const sink = w.memory(id, SIZE);
  const events = await times(COUNT, () => id.endpoint.receive(sink));
  assert.deepEqual(new Set(events.map(({ length }) => length)), new Set([SIZE]));
  return events;
}

const sendAll = (w, id, ...rest) => {
  const source = w.memory(id, SIZE);
  return times(COUNT, () => id.endpoint.send(source, ...rest));
};

/** The C programs put their queue pair's number in the immediate data. */
function checkSenders(events) {
  for (const { sender, immediate } of events) {
    assert.deepEqual([sender.address, sender.queuePair], [THERE, immediate]);
  }
}

/** rping's messages describe a buffer: address, key and length, big-endian. */
function rpingMessages(w, id) {
  const inbox = w.memory(id, 16);
  const outbox = w.memory(id, 16);
  const viewOf = ({ bytes }) => new DataView(bytes.buffer, bytes.byteOffset);
  let arrival = id.endpoint.receive(inbox);
  return {
    async say({ address, key, length } = { address: 0n, key: 0, length: 0 }) {
      const view = viewOf(outbox);
      view.setBigUint64(0, address);
      view.setUint32(8, key);
      view.setUint32(12, length);
      await id.endpoint.send(outbox);
    },
    async hear() {
      await arrival;
      const view = viewOf(inbox);
      const address = view.getBigUint64(0);
      const key = view.getUint32(8);
      const length = view.getUint32(12);
      arrival = id.endpoint.receive(inbox);
      return RemoteSegment.from({ address, key, length });
    },
  };
}

export default {
  async 'ucmatose connects twice to our listener'(w) {
    const { listener, target } = await w.listener({}, { host: '0.0.0.0' });
    const client = onPeer(`ucmatose -s ${HERE} -p ${target.port} -c 2 -t 32 ${TRAFFIC}`);
    const ids = [await w.request(listener), await w.request(listener)];
    for (const { route, readDepths } of ids) {
      assert.deepEqual([route.destinationGid, route.path.trafficClass], [THERE, 32]);
      assert.deepEqual(readDepths, { maxReadsIn: 1, maxReadsOut: 1 });
    }
    const heard = ids.map((id) => hearAll(w, id));
    await Promise.all(ids.map((id) => id.accept().then(() => sendAll(w, id))));
    await Promise.all(heard);
    await Promise.all(ids.map((id) => id.disconnect()));
    assert.match(await client, /data transfers complete/);
  },

  async "we connect to ucmatose's listener"(w) {
    const server = onPeer(`ucmatose -p 7001 ${TRAFFIC}`);
    let heard;
    const { id } = await dial(async () => {
      const id = w.id();
      await id.resolveAddress({ host: THERE, port: 7001 });
      (heard = hearAll(w, id)).catch(() => undefined);
      return id;
    });
    assert.deepEqual([id.route.sourceGid, id.route.destinationGid], [HERE, THERE]);
    await heard;
    // The server may disconnect before the last acknowledgement gets here; its output is the proof.
    await sendAll(w, id).catch((error) => assert.equal(error.reason, 'disconnected'));
    assert.equal(await id.endpoint.closed, 'disconnected');
    assert.match(await server, /data transfers complete/);
  },

  async 'udaddy looks up our service, and gets replies'(w) {
    const { listener } = await w.listener(
      { portSpace: 'udp' },
      { host: '0.0.0.0', port: UDADDY_PORT },
    );
    const client = onPeer(`udaddy -s ${HERE} ${TRAFFIC}`);
    const id = await w.request(listener);
    const heard = hearAll(w, id);
    await id.accept();
    checkSenders(await heard);
    await sendAll(w, id, (await heard)[0].sender);
    assert.match(await client, /data transfers complete/);
  },

  async "we look up udaddy's service, and get replies"(w) {
    const server = onPeer(`udaddy ${TRAFFIC}`);
    const { id, handle } = await dial(() => w.udp(), { host: THERE, port: UDADDY_PORT });
    const heard = hearAll(w, id);
    await sendAll(w, id, handle, { immediate: id.endpoint.local.queuePair });
    checkSenders(await heard);
    assert.match(await server, /data transfers complete/);
  },

  async 'mckey sends to a group of ours, and hears one that we only send to'(w) {
    const inward = w.group();
    const outward = w.group();
    const member = await w.socket();
    const sender = await w.socket();
    await member.join(inward);
    const heard = hearAll(w, member);
    const handle = await sender.join(outward, { sendOnly: true });
    // A sender exits without waiting for its sends, which may cost it the last of them.
    const sendUntilHeard = async () => {
      const output = await onPeer(`mckey -m ${inward} -b ${THERE} -s ${TRAFFIC}`);
      return member.endpoint.counters().receives < COUNT ? sendUntilHeard() : output;
    };
    let over = false;
    const programs = Promise.all([
      sendUntilHeard(),
      onPeer(`mckey -m ${outward} -b ${THERE} ${TRAFFIC}`),
    ]).finally(() => (over = true));
    // Nothing says when mckey has joined, and it ends only once it has had all its messages.
    const source = w.memory(sender, SIZE);
    while (!over) await Promise.all([sender.endpoint.send(source, handle), sleep(50)]);
    for (const output of await programs) assert.match(output, /data transfers complete/);
    checkSenders(await heard);
  },

  async 'rping checks our server over IPv6'(w) {
    const { listener, target } = await w.listener({}, { host: '::' });
    const client = onPeer(`rping -c -a ${HERE6} -p ${target.port} -C 3 -V -v`);
    const id = await w.request(listener);
    assert.deepEqual([id.remote.address, id.route.destinationGid], [THERE6, THERE6]);
    const messages = rpingMessages(w, id);
    await id.accept();
    for (let round = 0; round < 3; round++) {
      const source = await messages.hear();
      const ping = w.memory(id, source.length);
      await id.endpoint.read(ping, source);
      assert.match(read(ping.bytes), new RegExp(`^rdma-ping-${round}: `));
      await messages.say();
      await id.endpoint.write(ping, await messages.hear());
      await messages.say().catch((error) => assert.equal(round, 2, error));
    }
    assert.match(await client, /ping data: rdma-ping-2: /);
  },

  async "we check rping's server over IPv6"(w) {
    const server = onPeer(`rping -s -a ${THERE6} -p 7003 -C 3 -v`);
    const { id } = await dial(() => w.id(), { host: THERE6, port: 7003 });
    assert.equal(id.local.address, HERE6);
    const messages = rpingMessages(w, id);
    const sink = w.keep(id.zone.allocate(64, { access: ['remote-write'] }));
    for (const words of ['one', 'two', 'three']) {
      for (const buffer of [w.memory(id, `${words}\0`), sink]) {
        await messages.say(buffer.remote());
        await messages.hear();
      }
      assert.equal(read(sink.bytes), words);
    }
    await id.disconnect();
    assert.match(await server, /ping data: one\n.*ping data: two\n.*ping data: three\n/s);
  },
};
