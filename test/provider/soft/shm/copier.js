/** The peer of stopped.test.js. It repeats one operation until that fails, and reports how. */
import { openAdapter, RemoteSegment } from 'udapl';

const pz = openAdapter('soft', { links: ['shm'] }).createProtectionZone();
const memory = pz.allocate(4 << 20);
let connected;

async function repeat(operation, remote) {
  const { endpoint } = await connected;
  const local = memory.segment(0, remote.length);
  const { bytes } = local;
  let wasWrong = false;
  bytes.fill(0xff);
  try {
    for (let count = 0; ; count++) {
      await (operation === 'receive'
        ? endpoint.receive(local)
        : endpoint[operation](local, remote));
      wasWrong ||= bytes[0] === 2 || bytes.at(-1) === 2;
      if (count === 3) process.send('under way');
    }
  } catch (error) {
    endpoint.close();
    process.send({ error: error.message, wasWrong });
  }
}

process.on('message', ({ port, operation, remote }) => {
  if (port !== undefined) connected = pz.createEndpoint().connect({ port });
  else void repeat(operation, RemoteSegment.decode(Uint8Array.from(remote)));
});
