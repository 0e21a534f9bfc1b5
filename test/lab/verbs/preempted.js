/** A server on siw whose clients send before its `rdma_accept` has returned. */
import assert from 'node:assert/strict';
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { connect, createServer } from 'node:net';
import { networkInterfaces } from 'node:os';
import { mock } from 'node:test';
import { unreadBytes } from '../../../dist/ffi/libc/socket-diag.js';
import { SendQueue } from '../../../dist/provider/verbs/send-queue.js';
import { until } from '../../helpers.js';
import {
  ForeignPeer,
  mpaFrame,
  Op,
  tagged,
  untagged,
} from '../../provider/soft/iwarp/foreign-peer.js';
import { connectedPair, exchange, onEach, PROGRAMS, shell } from './support.js';

const CONNECTIONS = 8;

/** On one CPU, a real-time client runs ahead of this process whenever it can. */
function startClient(...command) {
  const client = spawn('chrt', ['--fifo', '1', ...command.map(String)]);
  client.stderr.on('data', (text) => process.stderr.write(text));
  return client;
}

/** Accepts a connection, and resolves with its endpoint and first message. */
async function acceptOne(point, pz, maxRequests) {
  const { value: request } = await point[Symbol.asyncIterator]().next();
  const endpoint = pz.createEndpoint({ maxRequests });
  const lmr = pz.allocate(64);
  const [{ length }] = await Promise.all([endpoint.receive(lmr), request.accept(endpoint)]);
  return { endpoint, message: lmr.segment(0, length) };
}

async function emptyReadsDuring(action) {
  const posts = mock.method(SendQueue.prototype, 'postEmptyRead').mock;
  await action().finally(() => posts.restore());
  return posts.callCount();
}

/** Runs a server at the lowest priority, and checks that it met the race. */
const asServer = (serve) => async (device) => {
  await shell(`chrt --idle --pid 0 ${process.pid}`);
  try {
    const count = await emptyReadsDuring(() => serve({ ...device, point: device.ia.listen() }));
    assert.notEqual(count, 0, 'no client sent early enough');
  } finally {
    await shell(`chrt --other --pid 0 ${process.pid}`);
  }
};

const echoesTo = (adapter) =>
  asServer(async ({ point, pz, address }) => {
    const args = [adapter, address, point.port, CONNECTIONS];
    const exited = once(startClient(process.execPath, PROGRAMS, 'echoClient', ...args), 'exit');
    for (let i = 0; i < CONNECTIONS; i++) {
      const { endpoint, message } = await acceptOne(point, pz, 1);
      await endpoint.send(message);
    }
    assert.deepEqual(await exited, [0, null]);
  });

/** Accepts a peer that has sent a message ahead of the reply, which leaves it unread every time. */
async function withUnreadMessage(
  { ia, pz, address },
  readsIn,
  check,
  options = { maxRequests: 1 },
) {
  const point = ia.listen();
  const peer = new ForeignPeer({ teardown: () => undefined }, connect(point.port, address));
  try {
    peer.send(mpaFrame('Req', { readsIn }));
    const { value: request } = await point[Symbol.asyncIterator]().next();
    peer.send(untagged(Op.send, Buffer.from('one')));
    await until(() => unreadBytes({ address, port: point.port }, request.remote) > 0);
    const endpoint = pz.createEndpoint(options);
    const receives = Promise.allSettled([8, 8].map((size) => endpoint.receive(pz.allocate(size))));
    await Promise.all([request.accept(endpoint), peer.takeMpa()]);
    await check({ peer, endpoint, receives });
  } finally {
    peer.socket.destroy();
  }
}

const lengthsOf = async (receives) => (await receives).map(({ value }) => value.length);

export const checks = onEach(['siw0'], {
  'a preempted server gets the first message of a client on siw': echoesTo('siw0'),
  'a preempted server gets the first message of a client on soft': echoesTo('soft'),

  "a preempted server gets rping's first message": asServer(async ({ point, pz, address }) => {
    for (let i = 0; i < CONNECTIONS; i++) {
      const accepted = acceptOne(point, pz, 0);
      // If rdma_cm picks a port that TCP is using, rping prints an error and hangs.
      for (let first, tries = 0; first === undefined; tries++) {
        assert.ok(tries < 5, 'rping cannot connect');
        const rping = startClient('rping', '-c', '-a', address, '-p', point.port);
        first = await Promise.race([accepted, once(rping.stderr, 'data').then(() => undefined)]);
        rping.kill();
      }
      // An address, a key and a length.
      assert.equal((await accepted).message.length, 16);
    }
  }),

  'a peer that serves no reads is sent none': (device) =>
    withUnreadMessage(device, 0, async ({ peer, endpoint, receives }) => {
      await endpoint.send(device.pz.allocate(4));
      assert.equal((await peer.takeFrame()).opcode, Op.send);
      peer.send(untagged(Op.send, Buffer.from('three'), { msn: 2 }));
      assert.deepEqual(await lengthsOf(receives), [3, 5]);
    }),

  'a send does not wait for the empty read, which has no completion': (device) =>
    withUnreadMessage(device, 1, async ({ peer, endpoint, receives }) => {
      await endpoint.send(device.pz.allocate(4));
      const [read, send] = [await peer.takeFrame(), await peer.takeFrame()];
      assert.deepEqual([read.opcode, send.opcode], [Op.read, Op.send]);
      const sink = { key: read.payload.readUInt32BE(0), address: read.payload.readBigUInt64BE(4) };
      peer.send(tagged(Op.response, sink), untagged(Op.send, Buffer.from('three'), { msn: 2 }));
      assert.deepEqual(await lengthsOf(receives), [3, 5]);
      assert.deepEqual([endpoint.state, endpoint.requestsAvailable], ['connected', 1]);
    }),

  'an empty read that is flushed does not overflow a full completion queue': async (device) => {
    // siw rounds a queue up to a power of two, so it has no entry to spare.
    const requests = device.ia.createEventDispatcher({ capacity: 8 });
    const check = async ({ peer, endpoint, receives }) => {
      const lmr = device.pz.allocate(4);
      for (let i = 0; i < 8; i++) endpoint.postSend(lmr);
      peer.socket.resetAndDestroy();
      // The kernel flushes the read while this thread polls nothing.
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 300);
      assert.doesNotMatch((await receives)[1].reason.message, /overflow/);
      const [client, server] = await connectedPair(device.pz, { requests, maxRequests: 0 });
      await exchange(device.pz, [server, client]);
    };
    await withUnreadMessage(device, 1, check, { requests, maxRequests: 8 });
  },

  async 'a server sends nothing before its client has'({ pz }) {
    assert.equal(await emptyReadsDuring(async () => exchange(pz, await connectedPair(pz))), 0);
  },

  async 'unread input is counted for each kind of address'({ address, link }) {
    const linkLocal = networkInterfaces()[link].find(({ scopeid }) => scopeid > 0);
    for (const [host, zone = ''] of [[address], ['2001:db8::1'], [linkLocal.address, `%${link}`]]) {
      const server = createServer({ pauseOnConnect: true }).listen(0, host + zone);
      await once(server, 'listening');
      const { port } = server.address();
      const client = connect(port, host + zone);
      const [[served]] = await Promise.all([once(server, 'connection'), once(client, 'connect')]);
      const local = { address: zone ? `${host}%${linkLocal.scopeid}` : host, port };
      const remote = { ...local, port: client.localPort };
      assert.equal(unreadBytes(local, remote), 0);
      client.write('seven b');
      await until(() => unreadBytes(local, remote) === 7);
      assert.equal(unreadBytes(local, { ...remote, port: 1 }), 0);
      for (const socket of [client, served]) socket.destroy();
      server.close();
    }
  },
});
