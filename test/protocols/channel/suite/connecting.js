import assert from 'node:assert/strict';
import { firstValueFrom, map, repeat, retry, switchMap, take, toArray } from 'rxjs';
import { connect$ } from 'udapl/channel';
import { encodeGreeting, decodeReject } from '../../../../dist/protocols/messaging/private-data.js';
import { checkSettings } from '../../../../dist/protocols/messaging/settings.js';
import { failureOf, range, until } from '../../../helpers.js';
import { collect, numbered, numberOf } from './rig.js';

const REJECTED = { code: 'DAT_CONNECTION_EVENT_PEER_REJECTED' };
const endpoints = (rig) => rig.adapter.resources().endpoint;
const greeting = (rig) => encodeGreeting(checkSettings({}), rig.adapter);

/** A client that is accepted, and then never says its hello. */
async function stall(rig, { port }) {
  const endpoint = rig.bareEndpoint();
  await endpoint.connect({ port, privateData: greeting(rig) });
  return endpoint;
}

export default {
  async 'a server turns away a stranger and a later version, saying why'(rig) {
    const server = await rig.listen();
    const later = Object.assign(greeting(rig), { 4: 2 });
    for (const [privateData, why] of [
      [Buffer.from('GET / HTTP/1.1'), 'protocol'],
      [later, 'version'],
    ]) {
      const attempt = rig.bareEndpoint().connect({ port: server.port, privateData });
      await assert.rejects(attempt, (error) => decodeReject(error.privateData) === why);
    }
    await Promise.all([rig.connect(server), rig.accept(server)]);
  },

  async 'a client names a server that is a stranger, or of a later version'(rig) {
    const point = rig.own(rig.adapter.listen());
    const answers = [
      [(request) => request.accept(rig.bareEndpoint()), /not a channel server/],
      [
        (request) => request.reject({ privateData: Buffer.from('uDch\x07') }),
        /version 7.*version 1/,
      ],
    ];
    for (const [answer, message] of answers) {
      void firstValueFrom(point.requests$).then((request) => void answer(request));
      await assert.rejects(rig.connect(point), { ...REJECTED, message });
    }
  },

  async 'only a client with the token gets in'(rig) {
    const server = await rig.listen({ token: 'open sesame' });
    for (const token of [undefined, 'open barley']) {
      await assert.rejects(rig.connect(server, { token }), { ...REJECTED, message: /token/ });
    }
    const token = Buffer.from('open sesame');
    await Promise.all([rig.connect(server, { token }), rig.accept(server)]);
  },

  async 'a handshake that stalls is ended, and never becomes a channel'(rig) {
    const server = await rig.listen({ handshakeTimeout: rig.isEmulated ? 1500 : 200 });
    const emitted = firstValueFrom(server.channels$.pipe(toArray()));
    const endpoint = rig.bareEndpoint();
    const attempt = endpoint.connect({ port: server.port, privateData: greeting(rig) });
    await Promise.allSettled([attempt, endpoint.closed]);
    await until(() => endpoints(rig) === 1);
    server.close();
    assert.deepEqual(await emitted, []);
  },

  async 'no more than the backlog are half open, and the next client waits its turn'(rig) {
    const server = await rig.listen({ backlog: 2, handshakeTimeout: 2 ** 31 - 1 });
    const stalled = [await stall(rig, server), await stall(rig, server)];
    const waiting = rig.connect(server);
    await until(() => rig.adapter.counters().requests === 3);
    await rig.roundTrip();
    assert.equal(endpoints(rig), 2 * stalled.length + 1);
    stalled[0].close();
    await Promise.all([waiting, rig.accept(server)]);
  },

  async 'a burst of clients, longer than the backlog, all get in'(rig) {
    const server = await rig.listen({ backlog: 2, handshakeTimeout: 2 ** 31 - 1 });
    server.channels$.subscribe((channel) => void rig.own(channel).send(numbered(1)));
    const visit = async () => numberOf(await (await rig.connect(server)).receive());
    assert.deepEqual(await Promise.all(range(6).map(visit)), range(6).fill(1));
  },

  async 'channels queue for a subscriber up to the backlog, and outlive their server'(rig) {
    const server = await rig.listen({ backlog: 1 });
    const client = await rig.connect(server);
    await assert.rejects(rig.connect(server), { ...REJECTED, message: /no room/ });
    const accepted = await rig.accept(server);
    server.close();
    await assert.rejects(rig.connect(server), { code: 'DAT_CONNECTION_EVENT_NON_PEER_REJECTED' });
    await client.send(numbered(3));
    assert.equal(numberOf(await accepted.receive()), 3);
  },

  async 'for await takes the channels one at a time, until the server closes'(rig) {
    const server = await rig.listen({ backlog: 2 });
    const clients = [await rig.connect(server), await rig.connect(server)];
    await rig.roundTrip();
    const accepted = [];
    for await (const channel of server) if (accepted.push(rig.own(channel))) break;
    const loop = (async () => {
      for await (const channel of server) accepted.push(rig.own(channel));
    })();
    clients.push(await rig.connect(server));
    await until(() => accepted.length === 3);
    server.close();
    await loop;
    for (const [i, client] of clients.entries()) {
      await client.send(numbered(i));
      assert.equal(numberOf(await accepted[i].receive()), i);
    }
  },

  async 'a server cannot be iterated while it has a subscriber'(rig) {
    const server = await rig.listen();
    server.channels$.subscribe();
    const { code } = await failureOf(server[Symbol.asyncIterator]().next());
    assert.equal(code, 'DAT_INVALID_STATE');
  },

  async 'connect$ reconnects under retry and repeat, and leaves nothing open'(rig) {
    const server = await rig.listen();
    let visits = 0;
    server.channels$.subscribe(async (channel) => {
      const visit = visits++;
      await channel.send(numbered(visit));
      await channel.receive().catch(() => undefined);
      if (visit === 0) channel.abort();
      else if (visit === 1) void channel.close();
    });
    const channel$ = connect$({ adapter: rig.adapter, port: server.port });
    await rig.roundTrip();
    assert.equal(visits, 0);
    const answer = (channel) => (message) => (void channel.send([]), message);
    const numbers$ = channel$.pipe(
      switchMap((channel) => channel.consume(answer(channel))),
      map(numberOf),
      retry(),
      repeat(),
    );
    assert.deepEqual(await firstValueFrom(numbers$.pipe(take(3), toArray())), [0, 1, 2]);
    await until(() => endpoints(rig) === 0);
  },

  async 'unsubscribing from connect$ drains its channel, or ends its attempt'(rig) {
    const server = await rig.listen();
    const channel$ = connect$({ adapter: rig.adapter, port: server.port });
    channel$.pipe(take(1)).subscribe((channel) => void channel.send(numbered(8, 1 << 17)));
    assert.deepEqual((await collect(await rig.accept(server))).map(numberOf), [8]);
    channel$.subscribe().unsubscribe();
    await until(() => endpoints(rig) === 0);
  },
};
