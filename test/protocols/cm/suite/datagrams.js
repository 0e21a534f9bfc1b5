import assert from 'node:assert/strict';
import { failureOf, pattern, until } from '../../../helpers.js';
import { history, read, text } from './world.js';

const JUNK = 0xa5;
const identity = ({ address, queuePair, qkey }) => ({ address, queuePair, qkey });

function junk(w, id, size) {
  const region = w.memory(id, size);
  region.bytes.fill(JUNK);
  return region;
}

async function deliver(w, from, to, destination, message) {
  const sink = w.memory(to, 64);
  const arrival = to.endpoint.receive(sink);
  await from.endpoint.send(w.memory(from, message), destination);
  const event = await arrival;
  assert.equal(read(sink.bytes), message);
  return event;
}

export default {
  async 'a lookup finds the endpoint of a service, which can reply to the sender'(w) {
    const { client, server, connected } = await w.knock(
      { portSpace: 'udp' },
      { privateData: text('who?') },
    );
    assert.equal(read(server.privateData), 'who?');
    await server.accept({ privateData: text('me') });
    const { handle, privateData } = await connected;
    assert.equal(read(privateData), 'me');
    assert.deepEqual(identity(handle.peer), server.endpoint.local);
    assert.equal(handle.peer.qkey, 0x01234567);

    const { sender } = await deliver(w, client, server, handle, 'ping');
    assert.deepEqual(identity(sender), client.endpoint.local);
    await deliver(w, server, client, sender, 'pong');
    assert.deepEqual(await history(client), ['address-resolved', 'route-resolved', 'established']);
    assert.deepEqual([handle.isOpen, client.endpoint.isOpen], [false, false]);
  },

  async 'datagrams travel over IPv6 too'(w) {
    const [[host]] = w.otherHosts;
    const { client, server, connected } = await w.knock({ portSpace: 'udp' }, { host }, { host });
    await server.accept();
    const { sender } = await deliver(w, client, server, (await connected).handle, 'ping');
    assert.equal(sender.address, host);
    await deliver(w, server, client, sender, 'pong');
    await deliver(w, server, client, client.endpoint.local, 'again');
  },

  async 'one endpoint can answer every lookup, and tell its senders apart'(w) {
    const { listener, target } = await w.listener({ portSpace: 'udp' });
    const { endpoint } = listener;
    listener.requests$.subscribe((request) => void request.accept({ endpoint }));
    const senders = new Set();
    for (const name of ['ann', 'bob', 'cat']) {
      const client = w.udp();
      const { handle } = await client.connect(target);
      const { sender } = await deliver(w, client, listener, handle, name);
      await deliver(w, listener, client, sender, `dear ${name}`);
      senders.add(sender.queuePair);
    }
    assert.equal(senders.size, 3);
  },

  async 'a lookup that is rejected, and one that nobody hears, are told apart'(w) {
    const { listener, target, server, connected } = await w.knock({ portSpace: 'udp' });
    await server.reject({ privateData: text('no') });
    const refusal = await failureOf(connected);
    assert.deepEqual([refusal.reason, read(refusal.privateData)], ['peer-rejected', 'no']);
    const silence = await failureOf(w.udp().connect({ ...target, timeout: 300 }));
    assert.equal(silence.reason, 'timed-out');
    await listener.close();
    const { reason, cause } = await failureOf(w.udp().connect(target));
    assert.deepEqual([reason, cause.code], ['non-peer-rejected', 'ECONNREFUSED']);
  },

  async 'a receive holds the payload alone, from no bytes to the MTU'(w) {
    const a = await w.socket();
    const b = await w.socket();
    const { maxSize } = a.endpoint.attributes;
    const source = w.memory(a, pattern(maxSize + 1));
    const tooLong = { code: 'DAT_LENGTH_ERROR', message: new RegExp(`at most ${maxSize} `) };
    for (const length of [0, 1, 40, 41, maxSize]) {
      await assert.rejects(a.endpoint.send(source, b.endpoint.local), tooLong);
      const sink = junk(w, b, maxSize + 128);
      const arrival = b.endpoint.receive(sink.segment(64, maxSize));
      await a.endpoint.send(source.segment(0, length), b.endpoint.local);
      const event = await arrival;
      assert.deepEqual([event.length, event.immediate], [length, undefined]);
      assert.deepEqual(identity(event.sender), a.endpoint.local);
      const expected = new Uint8Array(maxSize + 128).fill(JUNK);
      expected.set(pattern(length), 64);
      assert.deepEqual(sink.bytes, expected);
    }
  },

  async 'a datagram too long for its receive fails only that receive'(w) {
    const a = await w.socket();
    const b = await w.socket();
    const sink = junk(w, b, 16);
    const failure = failureOf(b.endpoint.receive(sink.segment(0, 8)));
    await a.endpoint.send(w.memory(a, a.endpoint.attributes.maxSize), b.endpoint.local);
    assert.equal((await failure).status, 'local-length');
    assert.deepEqual(sink.bytes.subarray(8), new Uint8Array(8).fill(JUNK));
    await deliver(w, a, b, b.endpoint.local, 'still here');
    assert.deepEqual([b.endpoint.counters().failures, b.endpoint.counters().receives], [1, 1]);
  },

  async 'segments gather and scatter, and immediate data comes along'(w) {
    const a = await w.socket();
    const b = await w.socket();
    const parts = [w.memory(b, 3), w.memory(b, 8)];
    const arrival = b.endpoint.receive(parts, { cookie: 'mine' });
    const pieces = [w.memory(a, 'ab'), w.memory(a, 'cdef')];
    await a.endpoint.send(pieces, b.endpoint.local, { immediate: 0xfedcba98 });
    const { length, immediate, cookie } = await arrival;
    assert.deepEqual([length, immediate, cookie], [6, 0xfedcba98, 'mine']);
    assert.deepEqual(
      parts.map(({ bytes }) => read(bytes)),
      ['abc', 'def'],
    );
  },

  async 'a datagram with another qkey is dropped'(w) {
    const a = await w.socket();
    const b = await w.socket({ qkey: 42 });
    const sink = w.memory(b, 16);
    const arrival = b.endpoint.receive(sink);
    await a.endpoint.send(w.memory(a, 'wrong'), { ...b.endpoint.local, qkey: 43 });
    await a.endpoint.send(w.memory(a, 'right'), b.endpoint.local);
    await arrival;
    assert.equal(read(sink.bytes), 'right');
    assert.equal(b.endpoint.counters().drops, w.adapter === 'soft' ? 1 : undefined);
  },

  async 'posts complete on a dispatcher in order, with no event loop'(w) {
    const COUNT = 40;
    const a = w.udp();
    const b = w.udp();
    for (const id of [a, b]) await id.bind({ host: w.host });
    const evd = w.keep(a.adapter.createEventDispatcher({ streams: ['datagram'] }));
    a.createEndpoint({ requests: evd, maxRequests: COUNT });
    b.createEndpoint({ receives: evd, maxReceives: COUNT });
    const source = w.memory(a, pattern(COUNT));
    const sink = w.memory(b, COUNT);
    const handle = a.zone.createAddressHandle(b.endpoint.local);
    a.endpoint.cork();
    for (let n = 0; n < COUNT; n++) {
      b.endpoint.postReceive(sink.segment(n, 1), { cookie: n });
      a.endpoint.postSend(source.segment(n, 1), handle, { immediate: n, suppress: n < COUNT - 1 });
    }
    assert.throws(() => a.endpoint.postSend(source, handle), /maxRequests is 40/);
    // What has been posted keeps its destination.
    handle.close();
    a.endpoint.uncork();

    const seen = { send: [], receive: [] };
    while (seen.receive.length < COUNT || seen.send.length === 0) {
      evd.drain(({ type, operation, status, cookie, immediate, endpoint }) => {
        assert.deepEqual([type, status], ['datagram', 'success']);
        assert.equal(endpoint, (operation === 'send' ? a : b).endpoint);
        seen[operation].push([cookie, immediate]);
      });
    }
    assert.equal(seen.send.length, 1);
    assert.deepEqual(
      seen.receive,
      Array.from({ length: COUNT }, (_, n) => [n, n]),
    );
    assert.deepEqual(sink.bytes, source.bytes);
    assert.throws(() => a.endpoint.postSend(source, handle), { code: 'DAT_INVALID_HANDLE' });
  },

  async 'sends to more peers than an endpoint keeps handles for all arrive'(w) {
    const a = await w.socket({ maxRequests: 300 });
    const b = await w.socket({ maxReceives: 300 });
    const source = w.memory(a, 1);
    const sink = w.memory(b, 1);
    const many = (make) => Array.from({ length: 300 }, make);
    const arrivals = many(() => b.endpoint.receive(sink));
    a.endpoint.cork();
    const sends = many(() => a.endpoint.send(source, { ...b.endpoint.local }));
    a.endpoint.uncork();
    await Promise.all([...sends, ...arrivals]);
    assert.equal(a.adapter.resources()['address-handle'], 0);
  },

  async 'closing flushes what was posted, and frees its memory'(w) {
    const id = await w.socket({ maxReceives: 1 });
    const sink = w.memory(id, 8);
    const receives = [id.endpoint.receive(sink), id.endpoint.receive(sink)];
    assert.throws(() => sink.close(), { code: 'DAT_INVALID_STATE' });
    await id.close();
    for (const receive of receives) await assert.rejects(receive, { status: 'flushed' });
    sink.close();
  },

  async 'members of a group hear it; a send-only member, and one that has left, do not'(w) {
    const group = w.group();
    const [sender, member, leaver, outsider] = [0, 1, 2, 3].map(() => w.udp());
    const handle = await sender.join(group, { sendOnly: true });
    await Promise.all([member.join(group), leaver.join(group), outsider.join(w.group())]);
    assert.deepEqual([sender.state, sender.local.address], ['bound', w.host]);
    assert.deepEqual(identity(handle.peer), {
      address: group,
      queuePair: 0xffffff,
      qkey: 0x01234567,
    });

    const heard = new Map([sender, member, leaver, outsider].map((id) => [id, []]));
    for (const [id, messages] of heard) {
      for (let count = 0; count < 3; count++) {
        const sink = w.memory(id, 16);
        id.endpoint.receive(sink).then(
          () => messages.push(read(sink.bytes)),
          () => undefined,
        );
      }
    }
    await sender.endpoint.send(w.memory(sender, 'one'), handle);
    await until(() => heard.get(member).length === 1 && heard.get(leaver).length === 1);
    await leaver.leave(group);
    await sender.endpoint.send(w.memory(sender, 'two'), handle);
    await until(() => heard.get(member).length === 2);
    // Whatever else was on its way has arrived before this does.
    for (const id of heard.keys())
      await member.endpoint.send(w.memory(member, 'end'), id.endpoint.local);
    await until(() => [...heard.values()].every((messages) => messages.includes('end')));
    assert.deepEqual(
      [...heard.values()],
      [['end'], ['one', 'two', 'end'], ['one', 'end'], ['end']],
    );
    assert.deepEqual(await history(sender), ['multicast-join']);
  },

  async 'a member can reply to whoever sent to the group'(w) {
    const group = w.group();
    const asker = await w.socket();
    const member = w.udp();
    await member.resolveAddress({ host: group });
    await member.join(group);
    const handle = await asker.join(group, { sendOnly: true });
    const { sender } = await deliver(w, asker, member, handle, 'anyone?');
    await deliver(w, member, asker, sender, 'yes');
  },

  async 'a group is joined once at a time, and can be left at any moment'(w) {
    const group = w.group();
    const id = await w.socket();
    await assert.rejects(id.join(w.host), { code: 'DAT_INVALID_ADDRESS' });
    await assert.rejects(id.leave(group), /has not joined/);
    const abandoned = failureOf(id.join(group));
    await id.leave(group);
    assert.equal((await abandoned).code, 'DAT_ABORT');

    const handle = await id.join(group);
    await assert.rejects(id.join(group), /already/);
    handle.close();
    await deliver(w, id, id, await id.join(group), 'to myself');
    void id.join(w.group());
    await id.close();
  },
};
