import { networkInterfaces } from 'node:os';
import test from 'ava';
import { open, runProgram } from '../../../dat/helpers.js';
import { acceptNext } from './raw-peer.js';

test('for want of descriptors a connection takes TCP, or fails with the cause', async (t) => {
  const { stdout } = await runProgram('few-descriptors');
  const { fallback, declined, noSocket, noMailbox } = JSON.parse(stdout);
  t.is(fallback, 'tcp');
  t.regex(declined, /^non-peer-rejected: .*listener has no descriptors/);
  t.regex(noSocket, /^unreachable: .*socket.*EMFILE/);
  t.regex(noMailbox, /^unreachable: .*memfd_create.*EMFILE/);
});

const hasIpv6 = networkInterfaces().lo?.some(({ address }) => address === '::1');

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
    const [client, server] = [pz.createEndpoint(), pz.createEndpoint()];
    const psp = ia.listen({ host: '::1' });
    await Promise.all([client.connect({ host: '::1', port: psp.port }), acceptNext(psp, server)]);
    t.deepEqual([client.local.address, server.remote.address], ['::1', '::1']);
  });
}
