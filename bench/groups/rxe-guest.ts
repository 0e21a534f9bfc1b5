/** The part of the rxe group that runs inside the lab. It prints its rows as one line of JSON. */
import { compare, type Peer, type Settings } from '../comparison.js';
import { freePort, perf, runPair } from '../programs.js';
import type { Unit } from '../units.js';

const settings: Settings = { pairs: Number(process.argv[2]), cpus: [0, 1] };
const DEVICE = { adapter: 'rxe0', link: 'roce' } as const;
const LATENCY = { size: 8, iterations: 5000 };
const BANDWIDTH = { size: 65536, iterations: 1000 };
/** Where perftest prints its median half round trip, and its average "MB/sec" of 2^20 bytes. */
const T_TYPICAL = 4;
const BW_AVERAGE = 3;

function perftest(
  name: string,
  unit: Unit,
  position: number,
  { size, iterations }: typeof LATENCY,
): Peer {
  const measure = async (): Promise<number> => {
    const server =
      `${name} -d rxe0 -x 1 -F -s ${size} -n ${iterations} -p ${await freePort()}`.split(' ');
    const output = await runPair(settings, {
      server,
      ready: /Waiting/,
      client: [...server, '127.0.0.1'],
    });
    const figures = new RegExp(`^ *${size}\\s+${iterations}\\s.*`, 'm').exec(output)?.[0];
    return Number(figures?.trim().split(/\s+/)[position]);
  };
  return { name, unit, measure };
}

const latency = await compare(settings.pairs, perftest('ib_send_lat', 'µs', T_TYPICAL, LATENCY), [
  {
    figure: '8-byte send latency',
    target: { atMost: 1.5 },
    measure: () => perf(settings, 'p50Micros', { test: 'send-lat', ...LATENCY, ...DEVICE }),
  },
]);
const bandwidth = await compare(
  settings.pairs,
  perftest('ib_write_bw', 'MiB/s', BW_AVERAGE, BANDWIDTH),
  [
    {
      figure: '64 KiB write bandwidth',
      target: { atLeast: 0.9 },
      measure: () =>
        perf(settings, 'mebibytesPerSecond', { test: 'write-bw', ...BANDWIDTH, ...DEVICE }),
    },
  ],
);
console.log(JSON.stringify([...latency, ...bandwidth]));
