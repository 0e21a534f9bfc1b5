/** The documented format, and each way of breaking its rules. */
import test from 'ava';
import { firstValueFrom, toArray } from 'rxjs';
import { pattern, range } from '../../helpers.js';
import { frame, Kind, large, packet, rawPeer, u32 } from './raw-peer.js';
import { assertBytes, collect, Rig } from './suite/rig.js';

const message = (length) => frame(Kind.message, pattern(length));
const LIMITS = { window: 50_000, maxMessageSize: 40_000 };

function talking(title, body) {
  test.serial(title, (t) =>
    Rig.run('shm', async (rig) => {
      const server = await rig.listen(LIMITS);
      await body(t, rig, server, rig.own(await rawPeer(rig.adapter, server.port)));
    }),
  );
}

talking('a peer that was written from the manual is understood', async (t, rig, server, peer) => {
  const body = pattern(30_064);
  peer.readable.bytes.set(body.subarray(64));
  const pieces = [peer.piece(0, 7), peer.piece(7, 29_993)];
  const frames = [message(5), large(body.length, body.subarray(0, 64)), ...pieces, message(0)];
  await peer.send(packet([peer.hello, ...frames, frame(Kind.end)]));
  const messages = await collect(await rig.accept(server));
  t.is(messages.length, 3);
  [pattern(5), body, pattern(0)].forEach((bytes, i) => assertBytes(messages[i].data, bytes));
});

const OFFENCES = {
  'a packet with no header': () => [Buffer.alloc(3)],
  'a packet with unknown flags': () => [packet([], 1 << 16)],
  'back more slots than it was using': () => [packet([], 1)],
  'back more pieces than were offered': () => [packet([], 1 << 8)],
  'a frame with half a header': () => [packet([Buffer.alloc(2)])],
  'a frame longer than its packet': () => [packet([message(20).subarray(0, 23)])],
  'a frame of kind 9': () => [packet([frame(9)])],
  'a frame of kind 4, 3 long': () => [packet([frame(Kind.credit, Buffer.alloc(3))])],
  'more credit than was used': () => [packet([frame(Kind.credit, u32(1))])],
  'a message for which it had no credit': () => range(5).map(() => packet([message(16_000)])),
  'a message of 40001 bytes': () => [packet([large(40_001)])],
  'a small message as a large one': () => [packet([large(16_448)])],
  'a message inside another': () => [packet([large(20_000), message(1)])],
  'a piece of no message': ({ piece }) => [packet([piece(0, 1)])],
  'a piece that does not fit': ({ piece }) => [packet([large(20_000), piece(0, 20_000)])],
  'too many pieces': ({ piece }) => [packet([large(20_000), ...range(65).map(() => piece(0, 1))])],
  'a message after its last': () => [packet([frame(Kind.end), message(1)])],
  'an end out of turn': () => [packet([large(20_000), frame(Kind.close)])],
  'an answer to a close that was not asked for': () => [packet([frame(Kind.closed)])],
  'a wrong hello': ({ hello }) => [packet([hello])],
};

for (const [offence, packets] of Object.entries(OFFENCES)) {
  talking(`a peer that sends ${offence} breaks its channel`, async (t, rig, server, peer) => {
    await peer.send(packet([peer.hello]));
    const channel = await rig.accept(server);
    for (const bytes of packets(peer)) await peer.send(bytes);
    t.is(await channel.closed, 'broken');
    t.regex(channel.error.message, new RegExp(`the peer sent ${offence}`));
  });
}

for (const [what, first] of Object.entries({
  'a message': message(1),
  'the hello of another connection': frame(Kind.hello, pattern(16)),
})) {
  talking(
    `a client that begins with ${what} never becomes a channel`,
    async (t, _, server, peer) => {
      const emitted = firstValueFrom(server.channels$.pipe(toArray()));
      await peer.send(packet([first, peer.hello]));
      await peer.endpoint.closed;
      server.close();
      t.deepEqual(await emitted, []);
    },
  );
}
