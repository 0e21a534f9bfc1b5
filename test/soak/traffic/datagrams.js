/** RDS: datagrams that are echoed, and regions that the peer reads and sends back. */
import { configure, createSocket } from 'udapl/rds';
import { checkBytes, needsShared, oneOf, payload, upTo, writableBytes } from '../bytes.js';
import { ignoreLoss, isAlive, isRefusal } from '../faults.js';

const SIZE = 1 << 17;

export const OPERATIONS = ['echoes', 'reads'];

// RDS remembers peers up to this limit, which must be reached while the run is warming up. Up to
// four are alive at once.
configure({ maxConnections: 6 });

async function bind({ adapter }, servicePort) {
  const socket = createSocket({ adapter: adapter.name, servicePort });
  await socket.bind({ address: adapter.attributes.address });
  return socket;
}

export async function serve(participant) {
  const { adapter } = participant;
  const socket = await bind(participant, 0);
  participant.servicePort = socket.address().servicePort;
  /** The peers that are alive, by service port. `ports` has the sockets that each has sent from. */
  const peers = new Map();

  async function echo({ data, cookie, address, port, servicePort }) {
    const peer = peers.get(servicePort);
    if (peer === undefined) return;
    peer.ports.add(port);
    const from = { address, port, servicePort };
    // A message with a cookie is as long as the region to read, and serves as the read's sink.
    if (cookie !== undefined) {
      if (needsShared(adapter)) data = writableBytes(adapter, data.length);
      await socket.read(data, from, { cookie }).catch(async (error) => {
        if (!isRefusal(error) || (await isAlive(peer, error))) throw error;
      });
    }
    if (peers.has(servicePort)) await socket.send(data, from);
  }
  socket.messages$.subscribe((message) => echo(message).catch(ignoreLoss));

  return {
    address: socket.address(),
    /** RDS would try for ever to deliver to a peer that has gone. */
    admit({ address, servicePort }, { gone, ping }) {
      const ports = new Set();
      const forgotten = gone.then(() => {
        for (const port of ports) socket.cancel({ address, port, servicePort });
        peers.delete(servicePort);
      });
      peers.set(servicePort, { ports, gone: forgotten, ping });
    },
    close: () => socket.close(),
  };
}

export async function visit(participant, to, checked, signal) {
  const socket = await bind(participant, participant.servicePort);
  const check = async (operation, expected) =>
    checked(operation, checkBytes((await socket.receive({ signal })).data, expected));
  try {
    await participant.repeat(30, async () => {
      const burst = Array.from({ length: upTo(16) }, () => payload(SIZE));
      await Promise.all(burst.map((data) => socket.send(data, to, { signal })));
      for (const expected of burst) await check('echoes', expected);
      if (oneOf(true, true, false)) return;
      const region = socket.register(burst[0], { useOnce: oneOf(true, false) });
      await socket.send(new Uint8Array(region.length), to, { cookie: region.cookie, signal });
      await check('reads', burst[0]);
      region.close();
    });
  } finally {
    socket.close();
  }
}
