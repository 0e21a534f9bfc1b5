/**
 * A cache whose GET is one-sided: a client asks once where a key's slot lies, and then reads it by RDMA.
 *
 *     node dist/examples/rpc-cache.js
 *
 * A SET overwrites the slot without waiting for readers, so a checksum exposes a torn read. An eviction
 * revokes the slot's handle, which fails later reads and leaves the connection open.
 *
 *     0         32       36
 *     | SHA-256 | length | value
 */
import assert from 'node:assert/strict';
import { createHash } from 'node:crypto';
import {
  type CallContext,
  type Client,
  connect,
  DatError,
  expose,
  type MemoryHandle,
  type Registration,
  type RemoteMemory,
  serve,
  type Server,
} from 'udapl/rpc';
import { serveParent, startServer } from './child-server.js';
import { runProgram } from './program.js';

const CAPACITY = 4;
const SLOT_SIZE = 8192;
const HEADER_SIZE = 36;

const checksum = (value: Uint8Array): Buffer => createHash('sha256').update(value).digest();

function encode(value: string): Buffer {
  const bytes = Buffer.from(value);
  if (HEADER_SIZE + bytes.length > SLOT_SIZE) throw new RangeError('The value is too long');
  const record = Buffer.concat([checksum(bytes), Buffer.alloc(4), bytes]);
  record.writeUInt32LE(bytes.length, 32);
  return record;
}

/** Returns `undefined` for a slot that was torn or wiped. */
function decode({ buffer, byteOffset, length }: Uint8Array): string | undefined {
  const record = Buffer.from(buffer, byteOffset, length);
  const bytes = record.subarray(HEADER_SIZE, HEADER_SIZE + record.readUInt32LE(32));
  return checksum(bytes).equals(record.subarray(0, 32)) ? bytes.toString() : undefined;
}

class Cache {
  readonly #slots = new Map<string, { memory: Registration; handle: MemoryHandle }>();
  readonly #readers = new Set<CallContext['peer']>();
  #lookups = 0;
  /** A function in an ordinary field would be served as a method. */
  readonly #allocate: Server['allocate'];

  constructor(allocate: Server['allocate']) {
    this.#allocate = allocate;
  }

  locate(key: string, { peer }: CallContext): MemoryHandle | undefined {
    this.#lookups++;
    this.#readers.add(peer);
    return this.#slots.get(key)?.handle;
  }

  async set({ key, value }: { key: string; value: string }): Promise<void> {
    const slots = this.#slots;
    const record = encode(value);
    // A reader on this host reaches allocated memory even while the server's thread is busy.
    const memory = slots.get(key)?.memory ?? this.#allocate(SLOT_SIZE);
    memory.bytes.set(record);
    if (!slots.has(key)) slots.set(key, { memory, handle: expose(memory.bytes) });
    if (slots.size <= CAPACITY) return;
    const [[oldestKey, oldest]] = slots;
    slots.delete(oldestKey);
    // Wiped, since the key may be set in a new slot before a reader has seen this one's revocation.
    oldest.memory.bytes.fill(0);
    await oldest.handle.revoke();
    oldest.memory.close();
  }

  stats(): { lookups: number; connections: number } {
    return { lookups: this.#lookups, connections: this.#readers.size };
  }
}

function getter(client: Client<Cache>): (key: string) => Promise<string | undefined> {
  const slots = new Map<string, RemoteMemory>();
  return async (key) => {
    for (;;) {
      const slot = slots.get(key) ?? (await client.call('locate', key));
      if (slot === undefined) return undefined;
      slots.set(key, slot);
      const value = await slot.read().then(decode, (error: unknown) => {
        if (!(error instanceof DatError && error.code === 'DAT_INVALID_HANDLE')) throw error;
      });
      if (typeof value === 'string') return value;
      // The slot is being overwritten, or has gone: only the server knows which.
      slots.delete(key);
      slot.release();
    }
  };
}

async function demonstrate(): Promise<void> {
  await using server = await startServer('cache');
  await using writer = await connect<Cache>({ port: server.port });
  await using reader = await connect<Cache>({ port: server.port });
  const get = getter(reader);
  const valueOf = (version: number): string => `${version} `.repeat(1000 + (version % 500));

  await writer.call('set', { key: 'hot', value: valueOf(0) });
  for (let i = 0; i < 1000; i++) assert.equal(await get('hot'), valueOf(0));
  console.log(`1000 GETs made ${(await reader.call('stats')).lookups} call to the server`);

  let stored = 0;
  async function overwrite(): Promise<void> {
    for (; stored < 500; stored++) {
      await writer.call('set', { key: 'hot', value: valueOf(stored + 1) });
      if (stored % 10 === 0) await writer.call('set', { key: `cold ${stored}`, value: 'cold' });
    }
  }
  async function check(): Promise<number> {
    let hits = 0;
    while (stored < 500) {
      const atLeast = stored;
      const value = await get('hot');
      if (value === undefined) continue;
      assert(value === valueOf(parseInt(value)) && parseInt(value) >= atLeast, 'A wrong value');
      hits++;
    }
    return hits;
  }
  const [hits] = await Promise.all([check(), overwrite()]);
  console.log(`${hits} GETs raced ${stored} overwrites, and none was torn or stale`);

  assert.equal(await get('hot'), valueOf(stored));
  for (let i = 0; i < CAPACITY; i++) await writer.call('set', { key: `new ${i}`, value: 'new' });
  assert.deepEqual([await get('hot'), await get('new 0')], [undefined, 'new']);
  assert.equal((await reader.call('stats')).connections, 1);
  console.log('An evicted key is a miss, and the reader still has its first connection');
}

await runProgram('rpc-cache', async () => {
  if (process.argv[2] === undefined) return demonstrate();
  const server: Server = await serve(new Cache((size) => server.allocate(size)));
  await serveParent(server);
});
