import { dirname, join } from 'node:path';
import type { Style, Test } from '../../cli/perf/plan.js';
import {
  compareWithBest,
  type Group,
  type Heading,
  type Peer,
  type Row,
  type Settings,
} from '../comparison.js';
import { freePort, perf, run, runPair } from '../programs.js';
import { CONDA_UCX, isPresent } from '../requirements.js';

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

interface Build {
  readonly program: string;
  readonly version: string;
}

const DEBIAN_UCX = '/usr/bin/ucx_perftest';
const SMALL = 8;
const LARGE = 2 ** 20;

/** For each of our figures, its column in ucx_perftest's output. UCX's "MB" is 2^20 bytes. */
const FIGURES = {
  p50Micros: { unit: 'µs', position: 1 },
  mebibytesPerSecond: { unit: 'MiB/s', position: 5 },
  messagesPerSecond: { unit: 'messages/s', position: 7 },
} as const;

type Field = keyof typeof FIGURES;
type Entry = Heading & { readonly test: Test; readonly style?: Style };

/** Neither build is the faster in every row. */
function findBuilds(): Promise<Build[]> {
  const programs = isPresent(CONDA_UCX) ? [DEBIAN_UCX, CONDA_UCX.path] : [DEBIAN_UCX];
  return Promise.all(
    programs.map(async (program) => {
      const about = await run([join(dirname(program), 'ucx_info'), '-v']);
      return { program, version: /\d+\.\d+/.exec(about)?.[0] ?? 'unknown' };
    }),
  );
}

function ucxPeer(
  settings: Settings,
  { program, version }: Build,
  setup: LinkSetup,
  test: string,
  size: number,
  field: Field,
): Peer {
  const iterations = setup.iterations[size === SMALL ? 'small' : 'large'];
  const flags = `-t ${test} -s ${size} -n ${iterations} -w ${iterations / 10} -f -v`.split(' ');
  const measure = async (): Promise<number> => {
    const server = [program, '-p', await freePort()];
    const client = [...server, '127.0.0.1', ...flags];
    const output = await runPair(
      settings,
      { server, ready: /Waiting/, client },
      { env: setup.env },
    );
    const figures = new RegExp(`^ *${iterations}[ ,].*`, 'm').exec(output)?.[0];
    return Number(figures?.trim().split(/[ ,]+/)[FIGURES[field].position]);
  };
  return { name: `${test}, UCX ${version}`, unit: FIGURES[field].unit, measure };
}

function ucxGroup(setup: LinkSetup): Group {
  const { link } = setup;
  return {
    name: `ucx-${link}`,
    title: `the software device over ${link}, against ucx_perftest`,
    needs: { 'ucx-utils': DEBIAN_UCX },
    optionalExtras: [CONDA_UCX],
    async run(settings) {
      const builds = await findBuilds();
      const compareWith = (
        peer: string,
        size: number,
        field: Field,
        entries: Entry[],
      ): Promise<Row[]> =>
        compareWithBest(
          settings.pairs,
          builds.map((build) => ucxPeer(settings, build, setup, peer, size, field)),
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
  latency: { poll: 1.3, stream: 2, promise: 2.5 },
  rate: 1,
  sendBandwidth: 1,
  writeBandwidth: 0.9,
  writePeer: 'ucp_put_bw',
});
