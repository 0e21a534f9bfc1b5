/** Host names that have several addresses, all of them on loopback. */
import dns from 'node:dns/promises';
import { once } from 'node:events';
import { syncBuiltinESMExports } from 'node:module';
import { createConnection } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import test from 'ava';
import { AF_INET } from '../../dist/ffi/libc/libc.js';
import { listenOn, openStreamSocket } from '../../dist/ffi/libc/socket.js';
import { closeDescriptor } from '../../dist/ffi/ownership.js';
import { open } from './helpers.js';

/** The name "2+3" has the addresses 127.0.0.2 and 127.0.0.3. */
dns.lookup = async (name) => name.split('+').map((n) => ({ address: `127.0.0.${n}`, family: 4 }));
syncBuiltinESMExports();

function serve(pz, host, answer = (request) => request.accept()) {
  const point = pz.adapter.listen({ host, createEndpoints: { zone: pz } });
  point.requests$.subscribe(answer);
  return point.port;
}

/** A listener whose queue is full, so that the kernel answers no more handshakes. */
async function silence(t, address, port) {
  const socket = openStreamSocket(AF_INET, (each) => listenOn(each, AF_INET, { address, port }, 0));
  const filler = createConnection({ host: address, port }).on('error', () => undefined);
  t.teardown(() => (filler.destroy(), closeDescriptor(socket)));
  await once(filler, 'connect');
}

for (const links of [['shm', 'tcp'], ['shm'], ['tcp']]) {
  test(`${links}: a server at the last address is reached, and posted receives stay`, async (t) => {
    const { pz } = open(t, { links });
    const port = serve(pz, '127.0.0.4', async (request) => {
      await request.accept();
      await request.endpoint.send(pz.allocate(5));
    });
    const ep = pz.createEndpoint();
    const received = ep.receive(pz.allocate(8));
    await ep.connect({ host: '2+3+4', port });
    t.deepEqual([ep.remote.address, (await received).length], ['127.0.0.4', 5]);
  });

  test(`${links}: a failure names each address`, async (t) => {
    const { pz } = open(t, { links });
    const port = serve(pz, '127.0.0.9');
    const message = /at 127\.0\.0\.2, nobody.*; at 127\.0\.0\.3, nobody/;
    const error = await t.throwsAsync(pz.createEndpoint().connect({ host: '2+3', port }), {
      message,
    });
    t.deepEqual([error.reason, error.cause.code], ['non-peer-rejected', 'ECONNREFUSED']);
  });
}

test('an address that is silent is passed over, and is named in a timeout', async (t) => {
  const { pz } = open(t);
  const port = serve(pz, '127.0.0.3');
  await silence(t, '127.0.0.2', port);
  const ep = pz.createEndpoint();
  await ep.connect({ host: '2+3', port });
  t.is(ep.remote.address, '127.0.0.3');
  const attempt = pz.createEndpoint().connect({ host: '4+2', port, timeout: 1000 });
  const message = /at 127\.0\.0\.4, nobody.*; at 127\.0\.0\.2, no answer/;
  await t.throwsAsync(attempt, { code: 'DAT_TIMEOUT_EXPIRED', message });
});

test('a server that is slow to accept is waited for, and a rejection is final', async (t) => {
  const { ia, pz } = open(t, { links: ['tcp'] });
  const port = serve(pz, '127.0.0.2', async (request) => {
    await sleep(400);
    request.reject();
  });
  ia.listen({ host: '127.0.0.3', port });
  const error = await t.throwsAsync(pz.createEndpoint().connect({ host: '2+3', port }));
  t.deepEqual([error.reason, ia.counters().requests], ['peer-rejected', 1]);
});

test('a route carries on to the other addresses when its first refuses', async (t) => {
  const { ia, pz } = open(t);
  const port = serve(pz, '127.0.0.3');
  const route = ia.createRoute();
  const ep = pz.createEndpoint();
  await route.resolveAddress({ host: '2+3', port });
  await route.resolveRoute();
  await route.connect(ep);
  t.is(ep.remote.address, '127.0.0.3');
});
