/**
 * Tests an adapter by using it: registers memory, and transfers data over a loopback connection.
 */
import { randomFillSync } from 'node:crypto';
import { firstValueFrom } from 'rxjs';
import { DatError, type InterfaceAdapter, openAdapter } from '../../dat/index.js';
import type { Finding } from './finding.js';

/**
 * How much memory must be registrable for the check to pass. A few connections would exhaust less.
 */
const WANTED_MEBIBYTES = 64;
/**
 * The bytes in each test transfer: several packets at any MTU, yet within the smallest usual
 * `RLIMIT_MEMLOCK`.
 */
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

/** Registers memory instead of reading RLIMIT_MEMLOCK, since a privileged process is exempt. */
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

/**
 * Runs a send, a write and a read, and returns the name of the first that corrupted its data, if
 * any. The caller frees the objects by closing the adapter.
 */
async function transfer(adapter: InterfaceAdapter, timeout: number): Promise<string | undefined> {
  const zone = adapter.createProtectionZone();
  const client = zone.createEndpoint();
  const server = zone.createEndpoint();
  const clientRegion = zone.allocate(TRANSFER_SIZE);
  const serverRegion = zone.allocate(TRANSFER_SIZE, { access: ['remote-read', 'remote-write'] });
  const listener = adapter.listen();
  await Promise.all([
    firstValueFrom(listener.requests$).then((request) => request.accept(server, { timeout })),
    client.connect({ host: listener.address, port: listener.port, timeout }),
  ]);
  const wait = { timeout };
  const operations = {
    send: () => Promise.all([server.receive(serverRegion, wait), client.send(clientRegion, wait)]),
    // A write may complete before it is placed, but a send cannot overtake it.
    write: () =>
      Promise.all([
        server.receive([], wait),
        client.write(clientRegion, serverRegion.remote(), wait),
        client.send([], wait),
      ]),
    read: () => client.read(clientRegion, serverRegion.remote(), wait),
  };
  for (const [name, operation] of Object.entries(operations)) {
    const expected = randomFillSync(Buffer.alloc(TRANSFER_SIZE));
    (name === 'read' ? serverRegion : clientRegion).bytes.set(expected);
    await operation();
    if (!expected.equals((name === 'read' ? clientRegion : serverRegion).bytes)) return name;
  }
  return undefined;
}
