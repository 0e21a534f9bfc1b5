/** Addresses, options, and the bounds on peers that never finish their handshake. */
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { readdirSync } from 'node:fs';
import { createConnection } from 'node:net';
import { networkInterfaces } from 'node:os';
import test from 'ava';
import { firstValueFrom } from 'rxjs';
import { openAdapter } from 'udapl';
import { MAX_HANDSHAKES } from '../../../../dist/provider/soft/acceptor.js';
import { connectPair, openZone } from './fixtures.js';
import { ForeignPeer, mpaFrame } from './foreign-peer.js';

const hasIpv6 = Object.values(networkInterfaces())
  .flat()
  .some(({ address }) => address === '::1');

function acceptAll(zone) {
  const point = zone.adapter.listen({ createEndpoints: { zone } });
  point.requests$.subscribe((request) => request.accept());
  return point;
}

test.serial('closing an adapter gives back every descriptor', async (t) => {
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

test('silent peers are bounded in number and in time, and lock nobody out', async (t) => {
  const zone = openZone(t);
  const { port } = acceptAll(zone);
  const peers = [];
  while (peers.length < MAX_HANDSHAKES + 8) peers.push(await ForeignPeer.connect(t, port));
  await Promise.all(peers.slice(0, 8).map(({ closed }) => closed));
  t.false(peers.at(-1).socket.destroyed);
  const endpoint = zone.createEndpoint();
  await endpoint.connect({ port });
  await Promise.all(peers.map(({ closed }) => closed));
  t.is(endpoint.state, 'connected');
});

for (const link of ['shm', 'tcp'])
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
  zone.adapter.device.inject('port-down');
  t.deepEqual(await Promise.all([client.closed, server.closed]), ['broken', 'broken']);
  t.is((await t.throwsAsync(attempt(zone))).reason, 'unreachable');
  t.is((await t.throwsAsync(attempt(client.zone))).reason, 'non-peer-rejected');
  zone.adapter.device.inject('port-up');
  await t.notThrowsAsync(attempt(client.zone));
});
