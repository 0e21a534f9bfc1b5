import { EventEmitter, once } from 'node:events';
import test from 'ava';
import { encodeGreeting } from '../../../dist/protocols/messaging/private-data.js';
import { checkSettings } from '../../../dist/protocols/messaging/settings.js';
import { range } from '../../helpers.js';
import { Rig } from './suite/rig.js';

const BACKLOG = 2;
const MAX_WAITING = 1024;

test('half-open channels of one source do not lock out another', (t) =>
  Rig.run('tcp', async (rig) => {
    const server = await rig.listen({ backlog: BACKLOG, handshakeTimeout: 2 ** 30 });
    const zone = rig.own(rig.adapter.createProtectionZone());
    const privateData = encodeGreeting(checkSettings({}), rig.adapter);
    const options = {
      port: server.port,
      localAddress: '127.0.0.2',
      privateData,
      timeout: Infinity,
    };
    const outcomes = new EventEmitter();
    const refused = once(outcomes, 'refused');
    // None of them says hello, and there is one more than can wait.
    for (const index of range(BACKLOG + MAX_WAITING + 1)) {
      const endpoint = rig.own(zone.createEndpoint({ maxRequests: 1, maxReceives: 1 }));
      endpoint.connect(options).catch((error) => outcomes.emit('refused', error));
      while (rig.adapter.counters().requests <= index) rig.adapter.progress();
    }
    t.is((await refused)[0].reason, 'peer-rejected');
    const [a, b] = await Promise.all([rig.connect(server), rig.accept(server)]);
    await a.send(Uint8Array.of(7));
    t.is((await b.receive()).data[0], 7);
  }));
