/** Tries an adapter for real: registers memory, and moves bytes from one endpoint to another. */
import { randomFillSync } from 'node:crypto';
import { firstValueFrom } from 'rxjs';
import { DatError, type InterfaceAdapter, openAdapter } from '../../dat/index.js';
import type { Finding } from './finding.js';

/** Less than this is used up by the buffers of a few connections. */
const WANTED_MEBIBYTES = 64;
/** Several packets at any MTU, yet within the smallest usual limit on locked memory. */
const TRANSFER_SIZE = 12 * 1024;

export async function checkAdapter(name: string, timeout: number): Promise<Finding[]> {
  let adapter;
  try {
    adapter = openAdapter(name);
  } catch (error) {
    if (!(error instanceof DatError)) throw error;
    return [{ check: 'open', status: 'failed', adapter: name, message: error.message }];
  }
  try {
    const memory = adapter.attributes.transport === 'software' ? [] : [checkMemory(adapter)];
    return [...memory, await checkLoopback(adapter, timeout)];
  } finally {
    adapter.close();
  }
}

/** The limit alone does not tell: a privileged process is exempt from it. */
function checkMemory(adapter: InterfaceAdapter): Finding {
  const subject = { check: 'memlock', status: 'ok', adapter: adapter.name } as const;
  try {
    const zone = adapter.createProtectionZone();
    zone.allocate(WANTED_MEBIBYTES << 20).close();
    zone.close();
    return { ...subject, message: `${WANTED_MEBIBYTES} MiB can be registered` };
  } catch (error) {
    if (!(error instanceof DatError)) throw error;
    const [message, remedy] = error.message.split(/\. (?=Raise )/);
    return { ...subject, status: 'failed', message, remedy };
  }
}

async function checkLoopback(adapter: InterfaceAdapter, timeout: number): Promise<Finding> {
  const subject = { check: 'loopback', status: 'failed', adapter: adapter.name } as const;
  const { address } = adapter.attributes;
  try {
    const damaged = await transfer(adapter, timeout);
    if (damaged === undefined) {
      const message = `a send, a write and a read through ${address} arrived intact`;
      return { ...subject, status: 'ok', message };
    }
    const remedy = "update the adapter's driver and firmware, and see dmesg";
    return { ...subject, message: `the bytes of a ${damaged} arrived damaged`, remedy };
  } catch (error) {
    if (!(error instanceof DatError)) throw error;
    const remedy =
      `see dmesg, and check that no firewall drops traffic to ${address}; ` +
      'if a Soft-RoCE link has been down, delete the device and add it again (rdma link)';
    return { ...subject, message: error.message, remedy };
  }
}

/** Names the first operation whose bytes differ. Closing the adapter frees what this makes. */
async function transfer(adapter: InterfaceAdapter, timeout: number): Promise<string | undefined> {
  const zone = adapter.createProtectionZone();
  const [client, server] = [zone.createEndpoint(), zone.createEndpoint()];
  const near = zone.allocate(TRANSFER_SIZE);
  const far = zone.allocate(TRANSFER_SIZE, { access: ['remote-read', 'remote-write'] });
  const point = adapter.listen();
  await Promise.all([
    firstValueFrom(point.requests$).then((request) => request.accept(server, { timeout })),
    client.connect({ host: point.address, port: point.port, timeout }),
  ]);
  const wait = { timeout };
  const operations = {
    send: () => Promise.all([server.receive(far, wait), client.send(near, wait)]),
    // A write may complete before it is placed, but a send cannot overtake it.
    write: () =>
      Promise.all([
        server.receive([], wait),
        client.write(near, far.remote(), wait),
        client.send([], wait),
      ]),
    read: () => client.read(near, far.remote(), wait),
  };
  for (const [name, operation] of Object.entries(operations)) {
    const expected = randomFillSync(Buffer.alloc(TRANSFER_SIZE));
    (name === 'read' ? far : near).bytes.set(expected);
    await operation();
    if (!expected.equals((name === 'read' ? near : far).bytes)) return name;
  }
  return undefined;
}
