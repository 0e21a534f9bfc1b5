/** The socket manager on loopback, with a made-up port and queue pairs that record their paths. */
import { once } from 'node:events';
import { createServer } from 'node:net';
import { SocketManager } from '../../../dist/provider/verbs/socket-cm/manager.js';
import { PORT_OFFSET, rawPeer } from './scm-peer.js';

const NO_DATA = new Uint8Array(0);

const gid = (index, text) => ({ index, gid: text });

// These addresses are only compared: no packet goes to them.
export function rocePort(host) {
  const ipGids = [gid(3, `::ffff:203.0.113.${host}`), gid(5, `2001:db8:5::${host}`)];
  const gids = [gid(0, `fe80::${host}`), ...ipGids];
  return { isRoce: true, lid: 0, mtu: 4096, needsGrh: true, gids, ipGids };
}

export function infinibandPort(lid) {
  const gids = [gid(0, `fe80::2:c903:0:${lid}`)];
  return { isRoce: false, lid, mtu: 4096, needsGrh: false, gids, ipGids: [] };
}

export class Rig {
  #cleanups = [];
  #lastQueuePair = 100;

  constructor(port) {
    const profile = {
      transport: port.isRoce ? 'roce' : 'infiniband',
      addresses: ['127.0.0.1'],
      isAddressChosen: false,
      attributes: { name: 'made-up', address: '127.0.0.1' },
    };
    this.manager = new SocketManager(profile, () => port);
  }

  /** One end. It gains `opened`, `info` and `end` as they happen. */
  end(depths = { maxReadsIn: 4, maxReadsOut: 8 }) {
    const side = { number: ++this.#lastQueuePair, events: [] };
    const queuePair = {
      number: side.number,
      failed: false,
      openPath: (path, agreed, options) => (side.opened = { ...path, ...agreed, ...options }),
      stop: () => (side.isStopped = true),
    };
    side.connection = this.manager.createConnection(queuePair, depths, {
      pollDevice: () => side.onPoll?.(),
      hasRequests: () => side.hasRequests === true,
      established: (info) => side.events.push('established') && (side.info = info),
      ended: (end) => side.events.push(end.reason) && (side.end = end),
    });
    this.#cleanups.push(() => side.connection.abort());
    return side;
  }

  listen(onRequest, port = 0) {
    const listener = this.manager.listen({ port, backlog: 1 }, onRequest);
    this.#cleanups.push(() => listener.close());
    return listener.local;
  }

  /** Listens, and accepts each request with a new end, which it adds to `ends`. */
  acceptAll(privateData = NO_DATA, parameters = {}) {
    const ends = [];
    const local = this.listen((request) => {
      ends.push(Object.assign(this.end(), { request }));
      ends.at(-1).connection.accept(request, privateData, parameters);
    });
    return { local, ends };
  }

  connect(remote, privateData = NO_DATA, parameters = {}) {
    const side = this.end();
    side.connection.connect(remote, privateData, parameters);
    return side;
  }

  /** Connects an end to a raw TCP server, and returns both. */
  async connectToRaw() {
    const server = createServer().listen(0, '127.0.0.1');
    await once(server, 'listening');
    const side = this.connect({ address: '127.0.0.1', port: server.address().port - PORT_OFFSET });
    const [socket] = await once(server, 'connection');
    server.close();
    this.#cleanups.push(() => socket.destroy());
    return [side, rawPeer(socket)];
  }

  close() {
    for (const cleanup of this.#cleanups) cleanup();
    this.manager.close();
  }
}

/** Connects two rigs with no event loop. Returns the client's end and the server's. */
export function connectRigs(client, server, { connect, accept } = {}) {
  const { local, ends } = server.acceptAll(Uint8Array.of(4, 5), accept);
  const side = client.connect(local, Uint8Array.of(1, 2, 3), connect);
  while (side.events.length === 0 || !ends[0]?.events.length) {
    client.manager.poll();
    server.manager.poll();
  }
  return [side, ends[0]];
}
