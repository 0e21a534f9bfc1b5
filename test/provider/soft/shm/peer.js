/** The other process of a test: `peer.js ROLE PORT [RESTRICTION]`. It connects, and plays the role. */
import { randomFillSync } from 'node:crypto';
import { openAdapter, RemoteSegment } from 'udapl';
import { forbid } from './sandbox.js';

const SIZE = 1 << 20;
const NOBODY = 65534;
const ACCESS = { access: ['remote-read', 'remote-write', 'remote-atomic'] };
const [role, port, restriction] = process.argv.slice(2);

if (restriction === 'another user') {
  // The native library is loaded on first use, from a folder that this user may not reach.
  openAdapter('soft').close();
  process.setuid(NOBODY);
} else if (restriction !== undefined) forbid(restriction);

const pz = openAdapter('soft').createProtectionZone();

async function connect(memory) {
  const ep = pz.createEndpoint();
  await ep.connect({ port: Number(port), privateData: memory.remote().encode() });
  return ep;
}

async function echo(memory) {
  const ep = await connect(memory);
  const { length } = await ep.receive(memory);
  await ep.send(memory.segment(0, length));
  await ep.closed;
}

const ROLES = {
  'echo allocated': () => echo(pz.allocate(SIZE, ACCESS)),
  'echo registered': () => echo(pz.register(new Uint8Array(SIZE), ACCESS)),

  /** It never lets the library run again, and ends when its last byte has been written. */
  async compute() {
    const memory = pz.allocate(SIZE, ACCESS);
    await connect(memory);
    const { bytes } = memory;
    bytes[0] = 1;
    while (Atomics.load(bytes, SIZE - 1) === 0);
    process.exit(0);
  },

  /** It writes wherever it is told until that fails, and then comes back for more. */
  async write() {
    const memory = pz.allocate(SIZE, ACCESS);
    const note = pz.allocate(16);
    memory.bytes.fill(0xff);
    for (;;) {
      const ep = await connect(memory);
      await ep.receive(note);
      const target = RemoteSegment.decode(note.bytes);
      try {
        for (;;) await ep.write(memory, target);
      } catch {
        ep.close();
      }
    }
  },

  async stream() {
    const memory = pz.allocate(SIZE, ACCESS);
    randomFillSync(memory.bytes);
    const ep = await connect(memory);
    for (;;) await Promise.all(Array.from({ length: 8 }, () => ep.send(memory)));
  },
};

await ROLES[role]();
