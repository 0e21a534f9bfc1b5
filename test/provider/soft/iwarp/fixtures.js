/** Adapters and connections for the tests of the TCP link. */
import { firstValueFrom } from 'rxjs';
import { openAdapter } from 'udapl';
import { ForeignPeer, mpaFrame, Op, tagged } from './foreign-peer.js';

export const ALL_ACCESS = ['remote-read', 'remote-write', 'remote-atomic'];

export function openZone(t, options = {}) {
  const adapter = openAdapter('soft', { links: ['tcp'], ...options });
  t.teardown(() => adapter.close());
  return adapter.createProtectionZone();
}

export function regionOf(zone, bytes, options) {
  const region = zone.allocate(bytes.length, options);
  region.bytes.set(bytes);
  return region;
}

export const bytesOf = (region, length) => Buffer.from(region.bytes.subarray(0, length));

/** The completion status of an operation, whether it succeeds or not. */
export const statusOf = (operation) =>
  operation.then(
    ({ status }) => status,
    ({ status }) => status,
  );

/** Connects two endpoints, on adapters of their own unless `sides` gives some. */
export async function connectPair(t, { adapter, client, server, host } = {}) {
  client ??= openZone(t, adapter).createEndpoint();
  server ??= openZone(t, adapter).createEndpoint();
  const point = server.zone.adapter.listen();
  await Promise.all([
    firstValueFrom(point.requests$).then((request) => request.accept(server)),
    client.connect({ host, port: point.port }),
  ]);
  point.close();
  return { client, server };
}

/** A foreign peer connects to `endpoint` with an MPA request made from `request`. */
export async function acceptForeign(t, endpoint, request = {}) {
  const point = endpoint.zone.adapter.listen();
  const peer = await ForeignPeer.connect(t, point.port);
  peer.send(mpaFrame('Req', request));
  const incoming = await firstValueFrom(point.requests$);
  const established = incoming.accept(endpoint, { privateData: Buffer.from('welcome') });
  const reply = await peer.takeMpa();
  point.close();
  if (!request.ready) await established;
  return { peer, incoming, reply, established };
}

/** `endpoint` connects to a foreign peer, which answers with an MPA reply made from `reply`. */
export async function connectForeign(t, endpoint, reply = {}, ...behindReply) {
  const listener = await ForeignPeer.listen(t);
  const established = endpoint.connect({ port: listener.port, privateData: Buffer.from('hello') });
  const peer = await listener.peer;
  const request = await peer.takeMpa();
  peer.send(mpaFrame('Rep', reply), ...behindReply);
  return { peer, request, established: await established };
}

/**
 * An MPA exchange with a new foreign peer. Afterwards the adapter has handled its earlier input, and
 * the other foreign peers have received its earlier output.
 */
export const foreignRoundTrip = (t, zone) => acceptForeign(t, zone.createEndpoint());

export const READY_BY_WRITE = tagged(Op.write, { key: 1, address: 0 });

/** A small seeded generator: `next(n)` returns a whole number below `n`. */
export function seeded(seed) {
  let state = seed;
  return (bound) => {
    state = (state + 0x9e3779b9) | 0;
    let word = Math.imul(state ^ (state >>> 16), 0x21f0aaad);
    word = Math.imul(word ^ (word >>> 15), 0x735a2d97);
    return ((word ^ (word >>> 15)) >>> 0) % bound;
  };
}
