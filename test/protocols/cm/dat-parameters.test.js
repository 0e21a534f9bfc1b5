/** What `ep.connect` and `request.accept` take besides an address. */
import test from 'ava';
import { firstValueFrom } from 'rxjs';
import { open } from '../../dat/helpers.js';

for (const link of ['tcp', 'shm']) {
  const links = [link];

  async function meet(t, { adapter, endpoint, connect, accept } = {}) {
    const server = open(t, { links });
    const client = open(t, { links, ...adapter }).pz.createEndpoint(endpoint);
    const point = server.ia.listen();
    const connected = client.connect({ port: point.port, ...connect });
    const request = await firstValueFrom(point.requests$);
    await Promise.all([request.accept(server.pz.createEndpoint(), accept), connected]);
    return { request, client };
  }

  test(`${link}: a request shows the local address and port that were asked for`, async (t) => {
    const spare = open(t, { links }).ia.listen({ host: '127.0.0.9' });
    spare.close();
    const local = { address: '127.0.0.9', port: spare.port };
    const connect = { localAddress: local.address, localPort: local.port };
    const { request, client } = await meet(t, { connect });
    t.deepEqual([request.remote, client.local], [local, local]);
  });

  test(`${link}: an adapter's own loopback address is its source`, async (t) => {
    const { request } = await meet(t, { adapter: { address: '127.0.0.2' } });
    t.is(request.remote.address, '127.0.0.2');
  });

  test(`${link}: a local port that is taken fails the attempt`, async (t) => {
    const { ia, pz } = open(t, { links });
    const { port } = ia.listen();
    const error = await t.throwsAsync(pz.createEndpoint().connect({ port, localPort: port }));
    t.like(error, { reason: 'unreachable', cause: { code: 'EADDRINUSE' } });
  });

  test(`${link}: a caller that names its address does not reach itself instead`, async (t) => {
    const { ia, pz } = open(t, { links, address: '127.0.0.2' });
    const { port } = ia.listen();
    for (const target of [{ host: '127.0.0.3' }, { localAddress: '127.0.0.2' }]) {
      const error = await t.throwsAsync(pz.createEndpoint().connect({ port, ...target }));
      t.is(error.reason, 'non-peer-rejected');
    }
  });

  test(`${link}: a request gives the peer's read depths as this side's`, async (t) => {
    const tuning = { retryCount: 1, rnrRetryCount: 0, typeOfService: 0x20, ackTimeout: 50 };
    const endpoint = { maxReadsIn: 3, maxReadsOut: 5 };
    const { request } = await meet(t, { endpoint, connect: tuning, accept: tuning });
    t.deepEqual(request.readDepths, { maxReadsIn: 5, maxReadsOut: 3 });
  });
}

test('a bad parameter is refused by name, and the endpoint stays unconnected', async (t) => {
  const ep = open(t).pz.createEndpoint();
  const bad = { retryCount: 8, rnrRetryCount: -1, typeOfService: 256, ackTimeout: 0 };
  for (const [name, value] of Object.entries({ ...bad, localPort: 65536, localAddress: 'here' })) {
    await t.throwsAsync(ep.connect({ port: 1, [name]: value }), { message: new RegExp(name) });
  }
  t.is(ep.state, 'unconnected');
});
