/** Works the kernel's RDS on host 2, through kernel-peer.c. */
import { once } from 'node:events';
import { connect } from 'node:net';
import { createInterface } from 'node:readline';
import { setTimeout as sleep } from 'node:timers/promises';

export const KERNEL_HOST = '192.0.2.2';
export const CONTROL_PORT = 7000;

let control;
let nextPort = 4000;

async function dial() {
  for (;;) {
    const socket = connect({ host: KERNEL_HOST, port: CONTROL_PORT, noDelay: true });
    try {
      await once(socket, 'connect');
      return { socket, answers: createInterface(socket)[Symbol.asyncIterator]() };
    } catch {
      await sleep(100);
    }
  }
}

/** FNV-1a, which is how the peer reports bytes. */
export function digest(bytes) {
  let hash = 2166136261;
  for (let at = 0; at < bytes.length; at++) hash = Math.imul(hash ^ bytes[at], 16777619);
  return hash >>> 0;
}

/** One kernel socket. Its calls throw an error whose `code` is the errno's name. */
export async function kernelSocket({
  address = KERNEL_HOST,
  buffer = 4 << 20,
  typeOfService = 0,
} = {}) {
  const port = nextPort++;
  const { socket, answers } = await (control ??= dial());
  const call = async (name, host, ...numbers) => {
    socket.write(`${name} ${port} ${host} ${[...numbers, 0, 0, 0, 0].slice(0, 4).join(' ')}\n`);
    const words = (await answers.next()).value.split(' ');
    if (words[0] !== 'error') return words;
    throw Object.assign(new Error(`The kernel's ${name}: ${words[1]}`), { code: words[1] });
  };
  const sending =
    (name) =>
    (to, length, seed = 0, last = 0) =>
      call(name, to.address, to.port, length, seed, last);
  await call('open', address, buffer, typeOfService);
  return {
    address,
    port,
    send: sending('send'),
    trySend: (to, length, seed) => sending('send')(to, length, seed, 1),
    offer: sending('offer'),
    read: (to, length, cookie) => sending('read')(to, length, 0, cookie),
    write: sending('write'),
    echo: (count) => call('echo', '-', count),
    revoke: (cookie) => call('revoke', '-', cookie),
    inspect: async (length) => Number(await call('inspect', '-', length)),
    close: () => call('close', '-'),
    async receive() {
      const words = await call('receive', '-');
      const [length, port, digest, , status] = words.map(Number);
      return { length, port, digest, cookie: BigInt(words[3]), status: status - 1 };
    },
  };
}
