import test from 'ava';
import { open } from '../dat/helpers.js';
import { connect } from '../helpers.js';

for (const link of ['shm', 'tcp']) {
  test(`a failed atomic tells a bad address from misaligned memory: ${link}`, async (t) => {
    const { pz } = open(t, { links: [link] });
    const access = ['remote-atomic'];
    const region = pz.register(new Uint8Array(64).subarray(4), { access, zeroBased: true });
    const causes = { 0: /zero-based region whose memory/, 4: /a misaligned atomic/ };
    for (const [offset, cause] of Object.entries(causes)) {
      const [client, server] = [pz.createEndpoint(), pz.createEndpoint()];
      await connect(client, server);
      await t.throwsAsync(client.fetchAdd(pz.allocate(8), region.remote(Number(offset), 8), 1));
      await server.closed;
      t.regex(server.error.message, cause);
    }
  });
}
