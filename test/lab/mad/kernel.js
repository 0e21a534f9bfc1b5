/** Inside the lab: datagrams through the kernel's own agents, from rxe0 to itself. Prints JSON. */
import { execFile } from 'node:child_process';
import { existsSync, readdirSync } from 'node:fs';
import { promisify } from 'node:util';
import { listMadDevices, openMadDevice } from 'udapl/mad';

if (!existsSync('/run/lab/settings')) throw new Error('This deletes a device: run it in the lab');

const managementClass = 0x09;
const ECHO = 1;
const SWALLOW = 2;
const UNKNOWN = 3;
const self = { gid: 'fe80::5054:ff:fe00:1' };
const patient = { timeout: 60_000 };

const failureOf = async (action) => {
  try {
    await action();
    return 'succeeded';
  } catch ({ code, message }) {
    return { code, message };
  }
};

async function exchange() {
  const descriptors = () => readdirSync('/proc/self/fd').length;
  openMadDevice().close();
  const before = descriptors();
  const server = openMadDevice('rxe0');
  const client = openMadDevice('rxe0');
  const swallowed = [];
  let sender;
  server.serve({
    managementClass,
    handler({ attribute, data, from, transactionId }) {
      sender = from.gid;
      if (attribute === ECHO) return { data: data.map((byte) => byte + 1) };
      if (attribute !== SWALLOW) return 'declined';
      swallowed.push(transactionId);
      return 'consumed';
    },
  });
  const port = client.port();
  const ask = (attribute, options, data) =>
    port.request(self, { managementClass, attribute, data }, options);
  const echoes = Array.from({ length: 20 }, (_, n) => ask(ECHO, patient, Uint8Array.of(n)));
  const result = {
    devices: listMadDevices(),
    echoes: (await Promise.all(echoes)).map(({ data }) => data[0]),
    consumed: await failureOf(() => ask(SWALLOW, { timeout: 100, retries: 2 })),
    declined: (await ask(UNKNOWN, patient)).status,
    tries: swallowed.length,
    sender,
    taken: await failureOf(() => client.serve({ managementClass })),
    subnet: await failureOf(() => port.nodeInfo({ path: [] })),
  };
  server.close();
  result.freed = await failureOf(() => client.serve({ managementClass }));
  client.close();
  result.leaked = descriptors() - before;
  process.seteuid(65534);
  return { ...result, unprivileged: await failureOf(() => openMadDevice('rxe0')) };
}

/** The service would keep the process alive, so this ends only if the removal closes it. */
async function removal() {
  const service = openMadDevice('rxe0').serve({ managementClass });
  const ended = new Promise((complete) => service.requests$.subscribe({ complete }));
  await Promise.all([ended, promisify(execFile)('rdma', ['link', 'delete', 'rxe0'])]);
  return { devices: listMadDevices() };
}

console.log(JSON.stringify(await (process.argv[2] === 'removal' ? removal() : exchange())));
