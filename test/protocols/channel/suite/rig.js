/** What a check of the suite is given: servers and channels on one adapter, closed after it. */
import assert from 'node:assert/strict';
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { createInterface } from 'node:readline';
import { fileURLToPath } from 'node:url';
import { firstValueFrom } from 'rxjs';
import { openAdapter } from 'udapl';
import { connect, listen } from 'udapl/channel';

export const KiB = 1024;
export const MiB = 1024 * KiB;
/** The longest message that travels in a packet. */
export const SMALL = 16 * KiB + 64;

export function assertBytes(actual, expected) {
  assert.ok(actual instanceof Uint8Array);
  assert.equal(actual.length, expected.length);
  assert.equal(Buffer.compare(actual, expected), 0, `the ${actual.length} bytes differ`);
}

export const numbered = (number, length = 4) =>
  Object.assign(new Uint32Array(length / 4), [number]);
export const numberOf = ({ data }) => new Uint32Array(data.buffer, data.byteOffset, 1)[0];

export async function collect(channel) {
  const messages = [];
  for await (const message of channel) messages.push(message);
  return messages;
}

export class Rig {
  programs = fileURLToPath(new URL('programs.js', import.meta.url));
  #cleanups = [];
  #serverOptions = {};

  /** `target` is the name of a device or of an imitation, or one of the software device's links. */
  constructor(target) {
    const isSoft = target === 'shm' || target === 'tcp';
    this.link = isSoft ? target : ({ rxe0: 'roce', siw0: 'iwarp' }[target] ?? 'tcp');
    this.env = { UDAPL_ADAPTER: isSoft ? 'soft' : target, UDAPL_LINKS: isSoft ? target : '' };
    this.isEmulated = !isSoft;
    this.openAdapter = () => openAdapter(this.env.UDAPL_ADAPTER, isSoft ? { links: [target] } : {});
    this.adapter = this.openAdapter();
  }

  /** An endpoint that knows nothing of channels. */
  bareEndpoint() {
    return this.own(this.own(this.adapter.createProtectionZone()).createEndpoint());
  }

  /** Runs a check, and then makes sure that closing its channels has released everything. */
  static async run(target, check) {
    const rig = new this(target);
    try {
      try {
        await check(rig);
      } finally {
        for (const cleanup of rig.#cleanups.reverse()) cleanup();
      }
      const open = Object.entries(rig.adapter.resources()).filter(([, number]) => number > 0);
      assert.deepEqual(open, []);
    } finally {
      rig.adapter.close();
    }
  }

  /** Like `run`, for channels with few buffers, whose servers share receives where they can. */
  static runCrowded(target, check) {
    return Rig.run(target, async (rig) => {
      await rig.crowd();
      rig.#serverOptions = { sharedQueue: true };
      await check(rig);
    });
  }

  /** Opens the eight channels that get a full set of buffers on an RDMA device. */
  async crowd() {
    for (let i = 0; i < 4; i++) await this.pair();
  }

  own(resource) {
    this.#cleanups.push(() => resource[Symbol.dispose]());
    return resource;
  }

  async listen(options) {
    return this.own(await listen({ adapter: this.adapter, ...this.#serverOptions, ...options }));
  }

  async connect({ port }, options) {
    return this.own(await connect({ adapter: this.adapter, port, ...options }));
  }

  async accept(server) {
    return this.own(await firstValueFrom(server.channels$));
  }

  /** The client's channel and the server's. */
  async pair(options, serverOptions = options) {
    const server = await this.listen(serverOptions);
    const pair = await Promise.all([this.connect(server, options), this.accept(server)]);
    server.close();
    return pair;
  }

  /**
   * Connects, echoes a message and closes, on a channel of its own. Whatever the adapter was about to
   * do has happened by then, so it proves that something has not.
   */
  async roundTrip() {
    const [client, server] = await this.pair();
    await client.send([]);
    await server.send((await server.receive()).data);
    await client.receive();
    await Promise.all([client.close(), server.closed]);
  }

  /** Starts one of programs.js. `line()` returns the next line that it prints. */
  start(name, ...args) {
    const argv = ['--expose-gc', this.programs, name, ...args.map(String)];
    const child = spawn(process.execPath, argv, {
      env: { ...process.env, ...this.env },
      stdio: ['ignore', 'pipe', 'inherit'],
    });
    this.#cleanups.push(() => child.kill('SIGKILL'));
    const lines = createInterface(child.stdout)[Symbol.asyncIterator]();
    const status = once(child, 'exit').then(([code, signal]) => code ?? signal);
    return { child, status, line: async () => (await lines.next()).value };
  }
}
