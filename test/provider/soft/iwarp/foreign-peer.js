/** An iWARP peer on node:net that does only as it is told. It shares no code with the product. */
import { once } from 'node:events';
import { connect, createServer } from 'node:net';
import { setImmediate as turn } from 'node:timers/promises';

export const Op = {
  write: 0,
  read: 1,
  response: 2,
  send: 3,
  sendInvalidate: 4,
  terminate: 7,
  immediate: 8,
  atomic: 10,
  atomicResponse: 11,
  extent: 14,
  status: 15,
};
export const Mpa = { markers: 0x80, crc: 0x40, rejected: 0x20, enhanced: 0x10, offer: 4, agree: 2 };
/** Bits of the two enhanced words, taken as one. */
export const Ready = { peerToPeer: 2 ** 31, send: 2 ** 30, write: 0x8000, read: 0x4000 };

const NOTHING = Buffer.alloc(0);

export const hex = (text) => Buffer.from(text.replaceAll(' ', ''), 'hex');

/** Big-endian words: four bytes for a number, eight for a BigInt. */
export function words(...values) {
  const digits = (value) =>
    typeof value === 'bigint'
      ? BigInt.asUintN(64, value).toString(16).padStart(16, '0')
      : (value >>> 0).toString(16).padStart(8, '0');
  return hex(values.map(digits).join(''));
}

export function bitwiseCrc32c(bytes) {
  let crc = -1;
  for (const byte of bytes) {
    crc ^= byte;
    for (let bit = 0; bit < 8; bit++) crc = (crc >>> 1) ^ (crc & 1 ? 0x82f63b78 : 0);
  }
  return ~crc >>> 0;
}

function frame(ddp, rdmap, header, payload) {
  const padding = Buffer.alloc(-payload.length & 3);
  const bytes = Buffer.concat([Buffer.of(0, 0, ddp, rdmap), header, payload, padding, words(0)]);
  bytes.writeUInt16BE(2 + header.length + payload.length);
  bytes.writeUInt32LE(bitwiseCrc32c(bytes.subarray(0, -4)), bytes.length - 4);
  return bytes;
}

export function tagged(opcode, { key, address }, payload = NOTHING, { last = true } = {}) {
  return frame(last ? 0xc1 : 0x81, 0x40 + opcode, words(key, BigInt(address)), payload);
}

export function untagged(opcode, payload = NOTHING, options = {}) {
  const { queue = 0, msn = 1, offset = 0, key = 0, last = true } = options;
  const { ddp = last ? 0x41 : 0x01, rdmap = 0x40 + opcode } = options;
  return frame(ddp, rdmap, words(key, queue, msn, offset), payload);
}

export function readRequest({ key, address, length }, msn = 1, sink = { key: 77, address: 0n }) {
  const payload = words(sink.key, sink.address, length, key, BigInt(address));
  return untagged(Op.read, payload, { queue: 1, msn });
}

export function status({ version = 1, flags = 0, placed = 0, credit = 0, subject = 0 } = {}) {
  const payload = words((version << 24) | (flags << 16), placed, credit, subject);
  return untagged(Op.status, payload, { queue: 4, msn: 0 });
}

export function mpaFrame(kind, options = {}) {
  const { revision = 2, flags = 0, readsIn = 8, readsOut = 8, ready = 0 } = options;
  const enhanced = revision === 2 ? words(ready + (readsIn << 16) + readsOut) : NOTHING;
  const body = Buffer.concat([enhanced, options.privateData ?? NOTHING]);
  const allFlags = flags | (revision === 2 ? Mpa.enhanced : 0);
  const header = Buffer.of(allFlags, revision, body.length >> 8, body.length);
  return Buffer.concat([Buffer.from(`MPA ID ${kind} Frame`), header, body]);
}

export class ForeignPeer {
  #input = NOTHING;
  #over = false;
  #wake = () => {};

  constructor(t, socket) {
    this.socket = socket.setNoDelay();
    socket.on('error', () => {});
    socket.on('data', (chunk) => {
      this.#input = Buffer.concat([this.#input, chunk]);
      this.#wake();
    });
    this.closed = new Promise((resolve) => socket.on('close', resolve)).then(() => {
      this.#over = true;
      this.#wake();
    });
    t.teardown(() => socket.destroy());
  }

  static async connect(t, port) {
    const peer = new ForeignPeer(t, connect({ host: '127.0.0.1', port }));
    await once(peer.socket, 'connect');
    return peer;
  }

  /** Returns a port, and a promise of the first peer to connect to it. */
  static async listen(t) {
    const server = createServer().listen(0, '127.0.0.1');
    t.teardown(() => server.close());
    await once(server, 'listening');
    const peer = once(server, 'connection').then(([socket]) => new ForeignPeer(t, socket));
    return { port: server.address().port, peer };
  }

  /** How many bytes have come and have not been taken. */
  get unread() {
    return this.#input.length;
  }

  send(...parts) {
    this.socket.write(Buffer.concat(parts));
  }

  /** Lets the event loop turn between chunks, so that each is read by itself. */
  async trickle(bytes, chunkSize) {
    for (let at = 0; at < bytes.length;) {
      this.socket.write(bytes.subarray(at, (at += chunkSize())));
      await turn();
      await turn();
    }
  }

  async take(length) {
    while (this.#input.length < length) {
      if (this.#over) throw new Error('The connection closed');
      await new Promise((resolve) => (this.#wake = resolve));
    }
    const bytes = this.#input.subarray(0, length);
    this.#input = this.#input.subarray(length);
    return bytes;
  }

  async takeMpa() {
    const header = await this.take(20);
    const body = await this.take(header.readUInt16BE(18));
    const enhanced = (header[16] & Mpa.enhanced) !== 0;
    return {
      key: header.toString('latin1', 0, 16),
      flags: header[16],
      revision: header[17],
      words: enhanced ? body.readUInt32BE(0) : undefined,
      privateData: body.subarray(enhanced ? 4 : 0),
    };
  }

  async takeFrame() {
    const prefix = await this.take(2);
    const length = prefix.readUInt16BE(0) + 2;
    const bytes = Buffer.concat([prefix, await this.take(length - 2 + (-length & 3) + 4)]);
    const isTagged = (bytes[2] & 0x80) !== 0;
    return {
      bytes,
      opcode: bytes[3] & 0x0f,
      last: (bytes[2] & 0x40) !== 0,
      key: bytes.readUInt32BE(4),
      ...(isTagged
        ? { address: bytes.readBigUInt64BE(8) }
        : { msn: bytes.readUInt32BE(12), offset: bytes.readUInt32BE(16) }),
      payload: bytes.subarray(isTagged ? 16 : 20, length),
      crcIsGood: bytes.readUInt32LE(bytes.length - 4) === bitwiseCrc32c(bytes.subarray(0, -4)),
    };
  }

  async takeMessage() {
    const frames = [await this.takeFrame()];
    while (!frames.at(-1).last) frames.push(await this.takeFrame());
    return { ...frames[0], frames, payload: Buffer.concat(frames.map(({ payload }) => payload)) };
  }

  /** Skips to the Terminate, and returns its layer, type and code as four hex digits. */
  async takeTerminate() {
    for (;;) {
      const { opcode, payload } = await this.takeFrame();
      if (opcode === Op.terminate) return payload.toString('hex', 0, 2);
    }
  }
}
