import type { Style, Test } from '../../cli/perf/plan.js';
import { compare, type Contender, type Group, type Peer, type Settings } from '../comparison.js';
import { freePort, perf, runPair } from '../programs.js';

/** One link of the software device, the same transport in UCX, and the ratios to reach. */
interface LinkSetup {
  readonly link: 'tcp' | 'shm';
  readonly env: NodeJS.ProcessEnv;
  /** Enough for UCX to run for about a second. */
  readonly iterations: { readonly small: number; readonly large: number };
  readonly latency: Readonly<Record<Style, number>>;
  readonly rate: number;
  readonly sendBandwidth: number;
  readonly writeBandwidth: number;
  readonly writePeer: 'tag_bw' | 'ucp_put_bw';
}

const SMALL = 8;
const LARGE = 2 ** 20;

/** For each of our figures, its column in ucx_perftest's output. UCX's "MB" is 2^20 bytes. */
const FIGURES = {
  p50Micros: { unit: 'µs', position: 1 },
  mebibytesPerSecond: { unit: 'MiB/s', position: 5 },
  messagesPerSecond: { unit: 'messages/s', position: 7 },
} as const;

type Field = keyof typeof FIGURES;
type Entry = Omit<Contender, 'measure'> & { readonly test: Test; readonly style?: Style };

function ucxPeer(
  settings: Settings,
  setup: LinkSetup,
  test: string,
  size: number,
  field: Field,
): Peer {
  const iterations = setup.iterations[size === SMALL ? 'small' : 'large'];
  const flags = `-t ${test} -s ${size} -n ${iterations} -w ${iterations / 10} -f -v`.split(' ');
  const measure = async (): Promise<number> => {
    const server = ['ucx_perftest', '-p', await freePort()];
    const client = [...server, '127.0.0.1', ...flags];
    const output = await runPair(
      settings,
      { server, ready: /Waiting/, client },
      { env: setup.env },
    );
    const figures = new RegExp(`^ *${iterations}[ ,].*`, 'm').exec(output)?.[0];
    return Number(figures?.trim().split(/[ ,]+/)[FIGURES[field].position]);
  };
  return { name: test, unit: FIGURES[field].unit, measure };
}

function ucxGroup(setup: LinkSetup): Group {
  const { link } = setup;
  return {
    name: `ucx-${link}`,
    title: `the software device over ${link}, against ucx_perftest`,
    needs: { 'ucx-utils': 'ucx_perftest' },
    async run(settings) {
      const compareWith = (
        peer: string,
        size: number,
        field: Field,
        entries: Entry[],
      ): ReturnType<typeof compare> =>
        compare(
          settings.pairs,
          ucxPeer(settings, setup, peer, size, field),
          entries.map(({ test, style = 'poll', ...entry }) => ({
            ...entry,
            measure: () => perf(settings, field, { test, size, style, adapter: 'soft', link }),
          })),
        );
      const latencies = Object.entries(setup.latency).map(([style, atMost]): Entry => ({
        figure: `8-byte send latency, ${style}`,
        test: 'send-lat',
        style: style as Style,
        target: { atMost },
      }));
      const entry = (figure: string, test: Test, atLeast: number): Entry[] => [
        { figure, test, target: { atLeast } },
      ];
      const rate = entry('8-byte message rate, corked', 'send-rate', setup.rate);
      const send = entry('1 MiB send bandwidth', 'send-bw', setup.sendBandwidth);
      const write = entry('1 MiB write bandwidth', 'write-bw', setup.writeBandwidth);
      return [
        ...(await compareWith('tag_lat', SMALL, 'p50Micros', latencies)),
        ...(await compareWith('tag_bw', SMALL, 'messagesPerSecond', rate)),
        ...(await compareWith('tag_bw', LARGE, 'mebibytesPerSecond', send)),
        ...(await compareWith(setup.writePeer, LARGE, 'mebibytesPerSecond', write)),
      ];
    },
  };
}

export const ucxTcp = ucxGroup({
  link: 'tcp',
  env: { UCX_TLS: 'tcp', UCX_NET_DEVICES: 'lo' },
  iterations: { small: 100_000, large: 3000 },
  latency: { poll: 1.1, stream: 1.5, promise: 1.5 },
  rate: 5,
  sendBandwidth: 1,
  writeBandwidth: 1,
  writePeer: 'tag_bw',
});

export const ucxShm = ucxGroup({
  link: 'shm',
  env: { UCX_TLS: 'posix,cma,self' },
  iterations: { small: 2_000_000, large: 10_000 },
  latency: { poll: 1, stream: 2, promise: 2 },
  rate: 1.5,
  sendBandwidth: 1,
  writeBandwidth: 0.9,
  writePeer: 'ucp_put_bw',
});
