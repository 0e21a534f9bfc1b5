/**
 * Moves a file between two processes with RDMA, and proves that every byte arrived.
 *
 *     npm start [path]
 *
 * The receiver registers a buffer for remote access. The sender takes the file a chunk at a time.
 * It *writes* each chunk to that buffer and *reads* it back, neither of which runs any of the
 * receiver's code. Then it *sends* a request that asks the receiver to hash the buffer.
 *
 * It uses an RDMA device if there is one, and the built-in software device if not.
 */
import { fork } from 'node:child_process';
import { createHash } from 'node:crypto';
import { once } from 'node:events';
import { type FileHandle, open } from 'node:fs/promises';
import { resolve } from 'node:path';
import { lastValueFrom, map, reduce, take } from 'rxjs';
import { type CompletionEvent, type InterfaceAdapter, openAdapter, RemoteSegment } from 'udapl';

const MEBIBYTE = 2 ** 20;
const CHUNK_SIZE = MEBIBYTE;
const PIECE_SIZE = 128 * 1024;
const DIGEST_SIZE = 32;
const PING_MS = 500;
const RECEIVER_FLAG = '--receiver';

interface Address {
  host: string;
  port: number;
}

/** The receiver: it shares a buffer, and answers each request with its digest so far. */
async function receive(adapter: InterfaceAdapter): Promise<void> {
  const zone = adapter.createProtectionZone();
  const target = zone.allocate(CHUNK_SIZE, { access: ['remote-write', 'remote-read'] });
  const chunkLength = new DataView(new ArrayBuffer(4));
  const request = zone.register(chunkLength);
  const reply = zone.allocate(DIGEST_SIZE);
  const hash = createHash('sha256');
  reply.bytes.set(hash.copy().digest());

  // A message needs a receive to land in, so post one before the sender can connect.
  const endpoint = zone.createEndpoint();
  let nextRequest = endpoint.receive(request);

  // Accepting hands the sender the buffer's address and key.
  const listener = adapter.listen({ endpoint });
  listener.requests$.subscribe((connectionRequest) => {
    void connectionRequest.accept(endpoint, { privateData: target.remote().encode() });
  });
  process.send?.({ host: listener.address, port: listener.port });

  // When the sender disconnects, the receive that is waiting is flushed and its promise rejects.
  while (await nextRequest.catch(() => undefined)) {
    const length = chunkLength.getUint32(0);
    if (length > 0) reply.bytes.set(hash.update(target.bytes.subarray(0, length)).copy().digest());
    nextRequest = endpoint.receive(request);
    // Without this wait, replies would pile up if the sender posted no receives for them.
    await endpoint.send(reply).catch(() => undefined);
  }
  if (endpoint.error) throw endpoint.error;
}

/** The sender: it connects, measures the latency, moves the file and compares digests. */
async function send(
  adapter: InterfaceAdapter,
  file: FileHandle,
  receiver: Address,
): Promise<Record<string, string>> {
  const zone = adapter.createProtectionZone();
  const outgoing = zone.allocate(CHUNK_SIZE);
  const returned = zone.allocate(CHUNK_SIZE);
  const chunkLength = new DataView(new ArrayBuffer(4));
  const request = zone.register(chunkLength);
  const reply = zone.allocate(DIGEST_SIZE);

  const completions = adapter.createEventDispatcher({ streams: ['dto'] });
  const endpoint = zone.createEndpoint({ requests: completions });
  const { privateData } = await endpoint.connect(receiver);
  const target = RemoteSegment.decode(privateData);

  /** Messages, with promises: asks the receiver to hash the first `length` bytes of its buffer. */
  async function requestDigest(length: number): Promise<void> {
    chunkLength.setUint32(0, length);
    await Promise.all([endpoint.receive(reply), endpoint.send(request)]);
  }

  /** RDMA, with a stream: posts many operations at once, and adds up their completions. */
  function writeAndReadBack(length: number): Promise<number> {
    const pieces = [];
    for (let at = 0; at < length; at += PIECE_SIZE)
      pieces.push([at, Math.min(PIECE_SIZE, length - at)]);
    for (const [at, size] of pieces)
      endpoint.postWrite(outgoing.segment(at, size), target.slice(at));
    for (const [at, size] of pieces)
      endpoint.postRead(returned.segment(at, size), target.slice(at));
    return lastValueFrom(
      completions.events$.pipe(
        take(2 * pieces.length),
        map(bytesMoved),
        reduce((sum, bytes) => sum + bytes),
      ),
    );
  }

  const roundTripMs = await medianMs(() => requestDigest(0));

  const original = createHash('sha256');
  const readBack = createHash('sha256');
  let size = 0;
  let moved = 0;
  let movingMs = 0;
  for (;;) {
    const { bytesRead } = await file.read(outgoing.bytes, 0, CHUNK_SIZE);
    if (bytesRead === 0) break;
    size += bytesRead;
    original.update(outgoing.bytes.subarray(0, bytesRead));

    const start = performance.now();
    moved += await writeAndReadBack(bytesRead);
    movingMs += performance.now() - start;

    readBack.update(returned.bytes.subarray(0, bytesRead));
    await requestDigest(bytesRead);
  }

  const digest = original.digest('hex');
  if (Buffer.from(reply.bytes).toString('hex') !== digest) throw new Error('The copy differs');
  if (readBack.digest('hex') !== digest) throw new Error('What was read back differs');
  const link = endpoint.link ?? '';
  await endpoint.disconnect();

  const rate = moved / MEBIBYTE / (movingMs / 1000);
  return {
    Size: `${size} bytes, written to another process and read back`,
    'SHA-256': `${digest} (the same at both ends)`,
    Adapter: adapter.name,
    Link: link,
    Latency: `${((roundTripMs * 1000) / 2).toFixed(1)} µs one way`,
    Bandwidth: size === 0 ? 'none: the file is empty' : `${rate.toFixed(1)} MiB/s`,
  };
}

/** A failed operation is an event like any other, so turn it into an error. */
function bytesMoved({ operation, status, length, endpoint }: CompletionEvent): number {
  if (status === 'success') return length;
  throw endpoint.error ?? new Error(`A ${operation} ended as '${status}'`);
}

async function medianMs(action: () => Promise<void>): Promise<number> {
  const times = [];
  for (const end = performance.now() + PING_MS; performance.now() < end;) {
    const start = performance.now();
    await action();
    times.push(performance.now() - start);
  }
  return times.sort((a, b) => a - b)[times.length >> 1];
}

async function openFile(path: string): Promise<FileHandle> {
  const file = await open(path);
  if (!(await file.stat()).isDirectory()) return file;
  await file.close();
  throw new Error(`${path} is a folder; give the path of a file`);
}

/** Starts the receiver as a second process, and sends it the file: by default, Node itself. */
async function main(adapter: InterfaceAdapter, name = process.execPath): Promise<void> {
  // npm runs scripts in the package's folder, and puts the user's folder in INIT_CWD.
  const path = resolve(process.env.INIT_CWD ?? '', name);
  const file = await openFile(path);
  const child = fork(new URL(import.meta.url), [RECEIVER_FLAG]);
  try {
    const [receiver] = await Promise.race([
      once(child, 'message') as Promise<[Address]>,
      once(child, 'exit').then(() => Promise.reject(new Error('The receiver did not start'))),
    ]);
    const report = await send(adapter, file, receiver);
    for (const [label, value] of Object.entries({ File: path, ...report })) {
      console.log(label.padEnd(10), value);
    }
  } finally {
    child.kill();
    await file.close();
  }
}

let adapter: InterfaceAdapter | undefined;
try {
  adapter = openAdapter();
  if (process.argv[2] === RECEIVER_FLAG) {
    process.on('disconnect', () => process.exit());
    await receive(adapter);
  } else await main(adapter, process.argv[2]);
} catch (error) {
  console.error(`file-transfer: ${(error as Error).message}`);
  process.exitCode = 1;
} finally {
  adapter?.close();
}
