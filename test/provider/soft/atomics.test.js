import test from 'ava';
import { open } from '../../dat/helpers.js';
import { connect } from '../../helpers.js';

for (const link of ['shm', 'tcp']) {
  test(`an atomic on misaligned zero-based memory fails with that cause: ${link}`, async (t) => {
    const { pz } = open(t, { links: [link] });
    const access = ['remote-atomic'];
    const region = pz.register(new Uint8Array(64).subarray(4), { access, zeroBased: true });
    const [client, server] = [pz.createEndpoint(), pz.createEndpoint()];
    await connect(client, server);
    const added = client.fetchAdd(pz.allocate(8), region.remote(), 1);
    await t.throwsAsync(added, { code: 'DAT_DTO_ERR_REMOTE_RESPONDER' });
    await server.closed;
    t.regex(server.error.message, /zero-based region whose memory/);
  });
}
