/** A peer that is written from the wire format in docs/rpc.md, on a plain channel. */
import assert from 'node:assert/strict';
import { firstValueFrom, Subject } from 'rxjs';
import { openAdapter } from 'udapl';
import * as channels from 'udapl/channel';
import { connect, expose, serve } from 'udapl/rpc';
import { decode, encode } from '../../../dist/protocols/common/codec/index.js';
import { pattern } from '../../helpers.js';

export const KiB = 1024;
export const MiB = 1024 * KiB;

const KINDS =
  'hello call result item error end cancel credit fetch chunk grant revoke release closing';
export const Kind = Object.fromEntries(KINDS.split(' ').map((name, index) => [name, index + 1]));
export const Flag = { large: 0x01, input: 0x02, items: 0x04, notStarted: 0x20, timedOut: 0x40 };
export const MAGIC = Buffer.from('uRPC').readUInt32LE();

export const u32 = (...numbers) => Buffer.from(Uint32Array.from(numbers).buffer);
const u64 = (...numbers) => Buffer.from(BigUint64Array.from(numbers, BigInt).buffer);
/** A count, as the codec writes one. */
export const count = (number) => (number < 0x80 ? [number] : [0xc5, ...u32(number)]);
export const encoded = (value) => Buffer.from(encode(value));
/** The encodings of a large `Uint8Array`, and of an array of a value's first handles. */
export const largeArray = (length) => Buffer.of(1, 0xdd, 2, ...count(length));
export function handleList(length) {
  const handles = Array.from({ length }, (_, index) => [0xde, ...count(index)]);
  return Buffer.from([1, 0xd1, count(length), handles, 0xc4].flat(2));
}

export function frame(kind, { flags = 0, id = 0, argument = 0, body = [], ...rest } = {}) {
  const header = Buffer.of(kind, flags, id, id >> 8, ...u32(argument));
  return Buffer.concat([header, 'value' in rest ? encoded(rest.value) : Uint8Array.from(body)]);
}

export const control = (name, id, argument) => frame(Kind[name], { id, argument });
export const hello = (value, fields) =>
  frame(Kind.hello, { flags: 1, argument: MAGIC, value, ...fields });
export const offer = (kind, id, encodingLength, size = encodingLength) =>
  frame(kind, { id, flags: Flag.large, body: u32(encodingLength, size) });
export const grant = (number, { flags = 1, address = 0, length = 0, key = 0 } = {}) =>
  frame(Kind.grant, { flags, argument: number, body: [...u64(address, length), ...u32(key)] });
export const release = (number, grants) =>
  frame(Kind.release, { argument: number, body: u64(grants) });

/** The messages that carry the parts of a large value. */
export function* chunks(id, ...parts) {
  for (const part of parts) {
    for (let at = 0; at < part.length; at += 2 * MiB) {
      const bytes = part.subarray(at, at + 2 * MiB);
      yield* [control('chunk', id, bytes.length), bytes];
    }
  }
}

export function parse(message) {
  const bytes = Buffer.from(message);
  assert.ok(bytes.length >= 8 && bytes.length <= 16_392, `a frame of ${bytes.length} bytes`);
  return {
    name: KINDS.split(' ')[bytes[0] - 1],
    flags: bytes[1],
    id: bytes.readUInt16LE(2),
    argument: bytes.readUInt32LE(4),
    body: bytes.subarray(8),
    get value() {
      return decode(new DataView(bytes.buffer), bytes.byteOffset + 8, bytes.length - 8);
    },
  };
}

export const CLIENT_HELLO = { methods: [], concurrency: 0, maxStreams: 0, maxMessageSize: 2 ** 31 };
export const SERVER_HELLO = {
  methods: ['first', 'second'],
  concurrency: 16,
  maxStreams: 16,
  maxMessageSize: 2 ** 31,
};
const SYNC = 0x7fff_ffff;

class RawPeer {
  constructor(channel) {
    this.channel = channel;
  }

  /** A send fails once the other side has broken the connection, which `rest` shows. */
  send(...messages) {
    return this.sendAll(messages);
  }

  async sendAll(messages) {
    await Promise.allSettled(Array.from(messages, (message) => this.channel.send(message)));
  }

  /** Returns a Call of a method that the server's hello has named. */
  call(id, method, { window = 0, ...fields } = {}) {
    const argument = this.greeting.methods.indexOf(method) + window * 0x10000;
    const hasBody = 'body' in fields || fields.flags & Flag.input;
    return frame(Kind.call, { id, argument, ...(!hasBody && { value: undefined }), ...fields });
  }

  /** Returns the next frame. A Chunk comes with its `bytes`. */
  async next() {
    const next = parse((await this.channel.receive()).data);
    if (next.name === 'chunk') next.bytes = (await this.channel.receive()).data;
    return next;
  }

  async expect(name, id) {
    const next = await this.next();
    assert.deepEqual([next.name, next.id], [name, id ?? next.id]);
    return next;
  }

  /** Sends a large value, as its receiver asks. `start` is the frame that offers it. */
  async sendLarge(start, ...parts) {
    const { id } = parse(start);
    await this.send(start);
    await this.expect('fetch', id);
    await this.sendAll(chunks(id, ...parts));
  }

  /**
   * Returns the frames that come before the other side has handled all of ours. The marker is a handle in
   * an item for no call, which either side releases at once.
   */
  async sync() {
    await this.send(grant(SYNC), frame(Kind.item, { id: 0xffff, value: 0 }));
    const frames = [];
    for (;;) {
      const next = await this.next();
      if (next.name === 'release' && next.argument === SYNC) return frames;
      frames.push(next);
    }
  }

  /** Returns the frames that come before the connection ends. */
  async rest() {
    const frames = [];
    for (;;) {
      try {
        frames.push(await this.next());
      } catch (error) {
        if (error.name === 'DatError') return frames;
        throw error;
      }
    }
  }
}

/** Lists frames as `'name id'`. */
export const outline = (frames) => frames.map(({ name, id }) => `${name} ${id}`);

/** Our server with a raw client, or our client with a raw server. It closes them after the test. */
export class Bench {
  /** What each call of `hang` was given. */
  hung = [];
  hot$ = new Subject();
  memory = pattern(64);
  handle = expose(this.memory, { access: ['read', 'write'] });
  #cleanups = [];

  service = {
    echo: (input) => input,
    hang: (input, { signal }) => {
      this.hung.push({ input, signal });
      return new Promise((resolve) => signal.addEventListener('abort', () => resolve()));
    },
    async *count(limit) {
      for (let i = 0; i < Math.min(limit, 1e5); i++) yield i;
    },
    async collect(items) {
      const all = [];
      for await (const item of items) all.push(item);
      return all;
    },
    fail(fields) {
      throw Object.assign(new RangeError(), fields);
    },
    bytes: (length) => pattern(length),
    hot: () => this.hot$,
    later: async () => this.service.count(3),
    handle: () => this.handle,
  };

  constructor(t, link) {
    this.adapter = openAdapter('soft', { links: [link] });
    t.teardown(async () => {
      for (const cleanup of this.#cleanups.reverse()) await cleanup();
      const open = Object.entries(this.adapter.resources()).filter(([, number]) => number > 0);
      this.adapter.close();
      assert.deepEqual(open, []);
    });
  }

  async serve(options, methods) {
    const { adapter } = this;
    const server = await serve({ ...this.service, ...methods }, { adapter, ...options });
    this.#cleanups.push(() => server.close({ timeout: 0 }));
    return (this.server = server);
  }

  async connect(options, port = this.server.port) {
    const client = await connect({ adapter: this.adapter, port, ...options });
    this.#cleanups.push(() => client.close());
    return client;
  }

  /** Connects, and reads the server's hello. With `greeting: null` it sends none of its own. */
  async rawClient({ greeting = CLIENT_HELLO, ...options } = {}) {
    const { adapter, server } = this;
    const peer = new RawPeer(await channels.connect({ adapter, port: server.port, ...options }));
    this.#cleanups.push(() => peer.channel.abort());
    peer.hello = await peer.expect('hello');
    peer.greeting = peer.hello.value;
    if (greeting !== null) await peer.send(hello(greeting));
    return peer;
  }

  /** Accepts one client, to which it says `first`. It goes on listening, so that the port stays ours. */
  async rawListener(first, options) {
    const listener = await channels.listen({ adapter: this.adapter, ...options });
    this.#cleanups.push(() => listener.close());
    const accept = async () => {
      const peer = new RawPeer(await firstValueFrom(listener.channels$));
      this.#cleanups.push(() => peer.channel.abort());
      peer.hello = await peer.expect('hello');
      await peer.send(first);
      return peer;
    };
    return { port: listener.port, accept, close: () => listener.close() };
  }

  async rawServer({ greeting, client: options, ...listenOptions } = {}) {
    const listener = await this.rawListener(hello({ ...SERVER_HELLO, ...greeting }), listenOptions);
    const [client, peer] = await Promise.all([
      this.connect(options, listener.port),
      listener.accept(),
    ]);
    this.#cleanups.push(() => peer.channel.abort());
    return { client, peer, listener };
  }
}
