/**
 * Moves a file between two processes with RDMA, and proves that every byte arrived.
 *
 *     npm start [path]
 *
 * The receiver opens a window of its memory to the sender. For each windowful of the file, the
 * sender *writes* it there and *reads* it back, neither of which runs any of the receiver's code.
 * Then it *sends* a message that asks the receiver to hash what is in the window.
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
const WINDOW = MEBIBYTE;
const PIECE = 128 * 1024;
const DIGEST_SIZE = 32;
const PING_MS = 500;
const RECEIVER_FLAG = '--receiver';

interface Address {
  host: string;
  port: number;
}

/** The receiver: it shares a window, and answers each message with its digest so far. */
async function receive(adapter: InterfaceAdapter): Promise<void> {
  const zone = adapter.createProtectionZone();
  const window = zone.allocate(WINDOW, { access: ['remote-write', 'remote-read'] });
  const filled = new DataView(new ArrayBuffer(4));
  const question = zone.register(filled);
  const answer = zone.allocate(DIGEST_SIZE);
  const hash = createHash('sha256');
  answer.bytes.set(hash.copy().digest());

  // A message needs a receive to land in, so post one before the sender can connect.
  const endpoint = zone.createEndpoint();
  let asked = endpoint.receive(question);

  // Accepting hands the sender the window's address and key.
  const listener = adapter.listen({ endpoint });
  listener.requests$.subscribe((request) => {
    void request.accept(endpoint, { privateData: window.remote().encode() });
  });
  process.send?.({ host: listener.address, port: listener.port });

  // When the sender disconnects, the receive that is waiting is flushed and its promise rejects.
  while (await asked.catch(() => undefined)) {
    const length = filled.getUint32(0);
    if (length > 0) answer.bytes.set(hash.update(window.bytes.subarray(0, length)).copy().digest());
    asked = endpoint.receive(question);
    // Without this wait, answers would pile up for a sender that asks and never receives.
    await endpoint.send(answer).catch(() => undefined);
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
  const outgoing = zone.allocate(WINDOW);
  const returned = zone.allocate(WINDOW);
  const filled = new DataView(new ArrayBuffer(4));
  const question = zone.register(filled);
  const answer = zone.allocate(DIGEST_SIZE);

  const completions = adapter.createEventDispatcher({ streams: ['dto'] });
  const endpoint = zone.createEndpoint({ requests: completions });
  const { privateData } = await endpoint.connect(receiver);
  const window = RemoteSegment.decode(privateData);

  /** Messages, with promises: asks the receiver to hash the first `length` bytes of its window. */
  async function ask(length: number): Promise<void> {
    filled.setUint32(0, length);
    await Promise.all([endpoint.receive(answer), endpoint.send(question)]);
  }

  /** RDMA, with a stream: posts many operations at once, and adds up their completions. */
  function writeAndReadBack(length: number): Promise<number> {
    const pieces = [];
    for (let at = 0; at < length; at += PIECE) pieces.push([at, Math.min(PIECE, length - at)]);
    for (const [at, size] of pieces)
      endpoint.postWrite(outgoing.segment(at, size), window.slice(at));
    for (const [at, size] of pieces)
      endpoint.postRead(returned.segment(at, size), window.slice(at));
    return lastValueFrom(
      completions.events$.pipe(
        take(2 * pieces.length),
        map(bytesMoved),
        reduce((sum, bytes) => sum + bytes),
      ),
    );
  }

  const roundTripMs = await medianMs(() => ask(0));

  const [original, readBack] = [createHash('sha256'), createHash('sha256')];
  let [size, moved, movingMs] = [0, 0, 0];
  for (;;) {
    const { bytesRead } = await file.read(outgoing.bytes, 0, WINDOW);
    if (bytesRead === 0) break;
    size += bytesRead;
    original.update(outgoing.bytes.subarray(0, bytesRead));

    const start = performance.now();
    moved += await writeAndReadBack(bytesRead);
    movingMs += performance.now() - start;

    readBack.update(returned.bytes.subarray(0, bytesRead));
    await ask(bytesRead);
  }

  const digest = original.digest('hex');
  if (Buffer.from(answer.bytes).toString('hex') !== digest) throw new Error('The copy differs');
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
  // npm runs scripts in the package's folder, and says in INIT_CWD where the user was.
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
