import { defaultDepth } from '../../cli/perf/plan.js';
import { compare, type Group, type Row, type Target } from '../comparison.js';
import type { Plan } from '../peers/rpc/system.js';
import type { Figure, SystemName } from '../peers/rpc.js';
import { perf, scriptAtBothEnds } from '../programs.js';
import { BIRPC, GRPC } from '../requirements.js';

type Link = Plan['link'];

const UNITS = { 'round-trip': 'µs', calls: 'calls/s', items: 'items/s' } as const;
const PEERS = { birpc: 'birpc, Unix', grpc: 'grpc-js, TCP' };

export const rpc: Group = {
  name: 'rpc',
  title: 'udapl/rpc, against birpc and grpc-js',
  needs: {},
  extras: [BIRPC, GRPC],
  async run(settings) {
    const row = (
      title: string,
      figure: Figure,
      link: Link,
      peer: keyof typeof PEERS,
      target: Target,
    ): Promise<Row[]> => {
      const measure = (name: SystemName) => (): Promise<number> =>
        scriptAtBothEnds(settings, 'peers/rpc.js', name, link, figure);
      return compare(
        settings.pairs,
        { name: PEERS[peer], unit: UNITS[figure], measure: measure(peer) },
        [{ figure: `${title}, ${link}`, target, measure: measure('ours') }],
      );
    };
    return [
      ...(await row("A call's round trip", 'round-trip', 'shm', 'birpc', { atMost: 0.15 })),
      ...(await row('Calls, 64 in flight', 'calls', 'shm', 'birpc', { atLeast: 2 })),
      ...(await row('Calls, 64 in flight', 'calls', 'tcp', 'grpc', { atLeast: 10 })),
      ...(await row('Items of one stream', 'items', 'shm', 'grpc', { atLeast: 10 })),
    ];
  },
};

export const remoteMemory: Group = {
  name: 'remote-memory',
  title: 'reads of remote memory over shm, against udapl perf read-bw',
  needs: {},
  async run(settings) {
    const rows = (size: number, entries: [string, string, number, Target?][]): Promise<Row[]> => {
      const run = { test: 'read-bw', size, adapter: 'soft', link: 'shm' } as const;
      const measure = (): Promise<number> => perf(settings, 'mebibytesPerSecond', run);
      return compare(
        settings.pairs,
        { name: 'read-bw', unit: 'MiB/s', measure },
        entries.map(([figure, kind, depth, target]) => ({
          figure,
          target,
          measure: () =>
            scriptAtBothEnds(settings, 'peers/remote-reads.js', kind, `${size}`, `${depth}`),
        })),
      );
    };
    const depth = defaultDepth('read-bw');
    return [
      ...(await rows(2 ** 20, [
        ['1 MiB, allocated', 'allocated', depth, { atLeast: 0.9 }],
        ['1 MiB, allocated, one at a time', 'allocated', 1],
        ['1 MiB, your own array', 'own', depth],
      ])),
      ...(await rows(4096, [
        ['256 × 4 KiB, allocated', 'allocated', 1, { atLeast: 0.8 }],
        ['256 × 4 KiB, your own array', 'own', 1],
      ])),
    ];
  },
};
