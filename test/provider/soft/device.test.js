/** The device on both links: addresses, options, and peers that never finish their handshake. */
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { readdirSync } from 'node:fs';
import { createConnection } from 'node:net';
import { networkInterfaces } from 'node:os';
import test from 'ava';
import { firstValueFrom } from 'rxjs';
import { openAdapter } from 'udapl';
import { injectFault } from 'udapl/testing';
import { MAX_HANDSHAKES } from '../../../dist/provider/sockets/acceptor.js';
import { open, runProgram } from '../../dat/helpers.js';
import { connect } from '../../helpers.js';
import { fullMatrix, quickOrFull } from '../../matrix.js';
import { connectPair, openZone } from './iwarp/fixtures.js';
import { ForeignPeer, mpaFrame } from './iwarp/foreign-peer.js';
import { acceptNext } from './shm/raw-peer.js';

const hasIpv6 = Object.values(networkInterfaces())
  .flat()
  .some(({ address }) => address === '::1');

function acceptAll(zone) {
  const point = zone.adapter.listen({ createEndpoints: { zone } });
  point.requests$.subscribe((request) => request.accept());
  return point;
}

test.serial('closing an adapter closes every descriptor', async (t) => {
  const count = () => readdirSync('/proc/self/fd').length;
  const cycle = async () => {
    const { client, server } = await connectPair(t);
    for (const { zone } of [client, server]) zone.adapter.close();
    return count();
  };
  t.is(await cycle(), await cycle());
});

test('listens on loopback unless given an address', async (t) => {
  t.is(openZone(t).adapter.listen().address, '127.0.0.1');
  // Any loopback address means this host.
  const { client } = await connectPair(t, { adapter: { address: '127.0.0.2' } });
  t.is(client.remote.address, '127.0.0.2');
});

(hasIpv6 ? test : test.skip)('connects over IPv6 (needs ::1)', async (t) => {
  const { client, server } = await connectPair(t, { adapter: { address: '::1' }, host: '::1' });
  t.is(client.remote.address, '::1');
  t.deepEqual(client.local, server.remote);
});

test('refuses bad options by name', (t) => {
  const cases = [
    [{ iwarp: { maxFrameSize: 65_536 } }, /iwarp\.maxFrameSize/],
    [{ iwarp: { crc: 'yes' } }, /iwarp\.crc/],
    [{ links: [] }, /links/],
    [{ address: 'here' }, /address/],
    [{ devicePort: 2 }, /port/i],
  ];
  for (const [options, message] of cases) t.throws(() => openAdapter('soft', options), { message });
});

test('a port in use, and a port with no listener, say so', async (t) => {
  const zone = openZone(t);
  const point = zone.adapter.listen();
  const { port } = point;
  t.throws(() => zone.adapter.listen({ port }), { code: 'DAT_CONN_QUAL_IN_USE' });
  point.close();
  const error = await t.throwsAsync(zone.createEndpoint().connect({ port }));
  t.is(error.reason, 'non-peer-rejected');
});

test('garbage is dropped at once, and never reported', async (t) => {
  const { adapter } = openZone(t);
  const { port } = adapter.listen();
  const garbage = [
    Buffer.from('GET'),
    mpaFrame('Rep'),
    mpaFrame('Req', { revision: 3 }),
    mpaFrame('Req', { privateData: Buffer.alloc(509) }),
    mpaFrame('Req').subarray(0, 20).fill(0, 18),
  ];
  for (const bytes of garbage) {
    const peer = await ForeignPeer.connect(t, port);
    peer.send(bytes);
    await peer.closed;
  }
  t.is(adapter.counters().requests, 0);
});

test('a request may come a byte at a time; accepting after its peer has left fails', async (t) => {
  const zone = openZone(t);
  const point = zone.adapter.listen();
  const peer = await ForeignPeer.connect(t, point.port);
  await peer.trickle(mpaFrame('Req', { privateData: Buffer.from('slow') }), () => 1);
  const request = await firstValueFrom(point.requests$);
  t.is(Buffer.from(request.privateData).toString(), 'slow');
  peer.socket.end();
  await peer.closed;
  t.is((await t.throwsAsync(request.accept(zone.createEndpoint()))).reason, 'accept-error');
});

test(`silent peers are bounded in ${quickOrFull('number', 'number and time')}, and lock nobody out`, async (t) => {
  const zone = openZone(t);
  const { port } = acceptAll(zone);
  const peers = [];
  while (peers.length < MAX_HANDSHAKES + 8) peers.push(await ForeignPeer.connect(t, port));
  await Promise.all(peers.slice(0, 8).map(({ closed }) => closed));
  t.false(peers.at(-1).socket.destroyed);
  const endpoint = zone.createEndpoint();
  await endpoint.connect({ port });
  // The rest are dropped after ten seconds.
  if (fullMatrix) await Promise.all(peers.map(({ closed }) => closed));
  t.is(endpoint.state, 'connected');
});

for (const link of quickOrFull(['tcp'], ['shm', 'tcp'])) {
  test(`a listener with no descriptors says that it is full, and recovers: ${link}`, async (t) => {
    const program = `
    import { closeSync, openSync } from 'node:fs';
    import { openAdapter } from 'udapl';
    const zone = openAdapter('soft', { links: ['${link}'] }).createProtectionZone();
    const point = zone.adapter.listen({ createEndpoints: { zone } });
    point.requests$.subscribe((request) => request.accept());
    const hoard = [];
    process.on('disconnect', () => process.exit()).on('message', (order) => {
      if (order === 'hoard') {
        try {
          for (;;) hoard.push(openSync('/dev/null'));
        } catch {}
      } else hoard.forEach((descriptor) => closeSync(descriptor));
      process.send('done');
    });
    process.send(point.port);`;
    const shell = ['-c', 'ulimit -n 256 && exec "$@"', 'sh'];
    const child = spawn('sh', [...shell, process.execPath, '--input-type=module', '-e', program], {
      stdio: ['ignore', 'inherit', 'inherit', 'ipc'],
    });
    t.teardown(() => child.kill());
    const answer = async () => (await once(child, 'message'))[0];
    const port = await answer();
    child.send('hoard');
    await answer();
    const ia = openAdapter('soft', { links: [link] });
    t.teardown(() => ia.close());
    const attempt = () => ia.createProtectionZone().createEndpoint().connect({ port });
    for (let i = 0; i < 40; i++) {
      const message = /the server is full: it has run out of descriptors/;
      t.like(await t.throwsAsync(attempt(), { message }), { reason: 'peer-rejected' });
    }
    child.send('release');
    await answer();
    await t.notThrowsAsync(attempt());
  });
}

test('silent peers of one source do not push out a slow peer of another', async (t) => {
  const { port } = acceptAll(openZone(t));
  const call = async (localAddress) => {
    const socket = createConnection({ host: '127.0.0.1', port, localAddress }).resume();
    t.teardown(() => socket.destroy());
    await once(socket, 'connect');
    return { socket, closed: once(socket, 'close') };
  };
  const slow = await call('127.0.0.2');
  const crowd = [];
  while (crowd.length < MAX_HANDSHAKES + 8) crowd.push(await call('127.0.0.1'));
  await Promise.all(crowd.slice(0, 9).map(({ closed }) => closed));
  t.deepEqual([slow.socket.bytesRead, slow.socket.destroyed], [0, false]);
});

test('a port that is down breaks connections and refuses new ones until it is up', async (t) => {
  const { client, server } = await connectPair(t);
  const { zone } = server;
  const { port } = acceptAll(zone);
  const attempt = (from) => from.createEndpoint().connect({ port });
  injectFault(zone.adapter, 'port-down');
  t.deepEqual(await Promise.all([client.closed, server.closed]), ['broken', 'broken']);
  t.is((await t.throwsAsync(attempt(zone))).reason, 'unreachable');
  t.is((await t.throwsAsync(attempt(client.zone))).reason, 'non-peer-rejected');
  injectFault(zone.adapter, 'port-up');
  await t.notThrowsAsync(attempt(client.zone));
});

test('for want of descriptors a connection takes TCP, or fails with the cause', async (t) => {
  const { stdout } = await runProgram('few-descriptors');
  const { fallback, declined, noSocket, noMailbox } = JSON.parse(stdout);
  t.is(fallback, 'tcp');
  t.regex(declined, /^non-peer-rejected: .*listener has no descriptors/);
  t.regex(noSocket, /^unreachable: .*socket.*EMFILE/);
  t.regex(noMailbox, /^unreachable: .*memfd_create.*EMFILE/);
});

for (const link of ['shm', 'tcp']) {
  const options = { links: [link], address: '127.0.0.2' };

  test(`loopback means this host, whichever address the adapter has: ${link}`, async (t) => {
    const { pz } = open(t, options);
    const client = pz.createEndpoint();
    const psp = pz.adapter.listen();
    const connected = client.connect({ host: '127.0.0.1', port: psp.port });
    await Promise.all([connected, acceptNext(psp, pz.createEndpoint())]);
    t.is(client.remote.address, '127.0.0.2');
    const named = { host: '127.0.0.1', port: psp.port, localAddress: '127.0.0.2' };
    const { cause } = await t.throwsAsync(pz.createEndpoint().connect(named));
    t.is(cause.code, 'ECONNREFUSED');
  });

  (hasIpv6 ? test : test.skip)(`the source is of the peer's family: ${link}`, async (t) => {
    const { ia, pz } = open(t, options);
    const client = pz.createEndpoint();
    const server = pz.createEndpoint();
    const psp = ia.listen({ host: '::1' });
    await Promise.all([client.connect({ host: '::1', port: psp.port }), acceptNext(psp, server)]);
    t.deepEqual([client.local.address, server.remote.address], ['::1', '::1']);
  });
}

for (const link of ['shm', 'tcp']) {
  test(`an atomic on misaligned zero-based memory fails with that cause: ${link}`, async (t) => {
    const { pz } = open(t, { links: [link] });
    const access = ['remote-atomic'];
    const region = pz.register(new Uint8Array(64).subarray(4), { access, zeroBased: true });
    const client = pz.createEndpoint();
    const server = pz.createEndpoint();
    await connect(client, server);
    const added = client.fetchAdd(pz.allocate(8), region.remote(), 1);
    await t.throwsAsync(added, { code: 'DAT_DTO_ERR_REMOTE_RESPONDER' });
    await server.closed;
    t.regex(server.error.message, /zero-based region whose memory/);
  });
}
