/**
 * One end of a measurement of reads of a `RemoteMemory` over shared memory: `allocated|own RANGE_SIZE DEPTH
 * server|client PORT`. Each read fetches 1 MiB, in ranges that are out of order. The client prints MiB/s.
 */
import { performance } from 'node:perf_hooks';
import { connect, expose, type MemoryHandle, serve } from 'udapl/rpc';
import { optionsOf } from './rpc/ours.js';

const SIZE = 2 ** 20;
const WARM_UP_MS = 1500;
const MEASURED_MS = 1000;
/** Odd, so that it visits each of a power of two of ranges. */
const STRIDE = 37;

interface Service {
  memory(): MemoryHandle;
  quit(): void;
}

const [kind, rangeSize, depth, role, port] = process.argv.slice(2);
const length = Number(rangeSize);
const options = optionsOf({ link: 'shm', port: Number(port) });

if (role === 'server') {
  const service: Service = {
    memory: () => expose(bytes),
    quit: () => void server.close().then(() => allocation?.close()),
  };
  const server = await serve(service, options);
  const allocation = kind === 'allocated' ? server.allocate(SIZE) : undefined;
  const bytes = allocation?.bytes ?? new Uint8Array(SIZE);
  for (let at = 0; at < SIZE; at += length) bytes.fill(1 + ((at / length) % 251), at, at + length);
  console.log('listening');
} else {
  const client = await connect<Service>(options);
  const memory = await client.call('memory');
  const into = new Uint8Array(SIZE);
  const ranges = Array.from({ length: SIZE / length }, (_, i) => ({
    offset: (i * STRIDE * length) % SIZE,
    length,
  }));
  const run = async (ms: number): Promise<number> => {
    const start = performance.now();
    let reads = 0;
    for (; performance.now() - start < ms; reads += Number(depth)) {
      await Promise.all(Array.from({ length: Number(depth) }, () => memory.read({ ranges, into })));
    }
    return reads / ((performance.now() - start) / 1000);
  };
  await run(WARM_UP_MS);
  into.fill(0);
  const rate = await run(MEASURED_MS);
  if (
    ranges.some(({ offset }, i) => into[(i + 1) * length - 1] !== 1 + ((offset / length) % 251))
  ) {
    throw new Error('The wrong bytes were read');
  }
  console.log(rate);
  await client.call('quit');
  await client.close();
}
