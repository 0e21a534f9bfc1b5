/**
 * A `node:cluster` program whose workers tell each client their process id.
 *
 * The primary takes commands from its parent, and answers each: `{ fork: options }` starts a worker
 * that listens with those options, and `{ stop: pid, how }` ends one. All end with the parent.
 */
import cluster from 'node:cluster';
import { once } from 'node:events';
import { listen } from 'udapl/channel';
import { getProvider, registerProvider } from 'udapl/provider';

/** Adds the adapter 'unsharing', which like an RDMA device does not claim to share ports. */
function registerUnsharing() {
  registerProvider({
    name: 'unsharing',
    list: () => [{ name: 'unsharing', transport: 'software', ports: [] }],
    open(name, options, events) {
      const device = getProvider('soft').open('soft', options, events);
      device.attributes = { ...device.attributes, name };
      delete device.attributes.sharesPorts;
      return device;
    },
  });
}

async function serve(options) {
  if (options.adapter === 'unsharing') registerUnsharing();
  try {
    const server = await listen(options);
    server.channels$.subscribe((channel) => channel.send(`${process.pid}`));
    process.on('disconnect', () => server.close());
    process.send({ pid: process.pid, port: server.port });
  } catch ({ code, message }) {
    process.send({ code, message });
  }
}

async function obey({ fork, stop, how }) {
  if (fork !== undefined) {
    const worker = cluster.fork({ LISTEN_OPTIONS: JSON.stringify(fork) });
    return (await once(worker, 'message'))[0];
  }
  const worker = Object.values(cluster.workers).find((each) => each.process.pid === stop);
  if (how === 'disconnect') worker.disconnect();
  else worker.process.kill(how);
  const [status, signal] = await once(worker, 'exit');
  return signal ?? status;
}

if (cluster.isWorker) {
  await serve(JSON.parse(process.env.LISTEN_OPTIONS));
} else {
  process.on('message', async (command) => process.send([command.id, await obey(command)]));
  process.on('disconnect', () => process.exit());
}
