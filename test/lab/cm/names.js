import assert from 'node:assert/strict';
import { nameFor } from '../../protocols/cm/suite/names.js';

const SIW_HOST = '198.51.100.1';

export default {
  async 'a name whose addresses select different devices reaches a server on either'(w) {
    const host = nameFor(w, [SIW_HOST, w.host]);
    for (const [address, adapter] of [
      [w.host, w.adapter],
      [SIW_HOST, 'siw0'],
    ]) {
      const { client, server, connected } = await w.knock({}, { host }, { host: address });
      await Promise.all([server.accept(), connected]);
      assert.deepEqual([client.remote.address, client.adapter.name], [address, adapter]);
      await w.exchange(client, server);
    }
  },
};
