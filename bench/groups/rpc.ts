import { compare, type Group, type Row, type Settings, type Target } from '../comparison.js';
import type { Plan } from '../peers/rpc/system.js';
import type { Figure, SystemName } from '../peers/rpc.js';
import { bothEnds, freePort, pathOf, perf } from '../programs.js';
import { BIRPC, GRPC } from '../requirements.js';

type Link = Plan['link'];

const measurer =
  (settings: Settings, program: string, ...args: string[]) =>
  async (): Promise<number> =>
    bothEnds(settings, [process.execPath, pathOf(program), ...args], [await freePort()]);

const UNITS: Record<Figure, string> = { 'round-trip': 'µs', calls: 'calls/s', items: 'items/s' };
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
      const measure = (name: SystemName): (() => Promise<number>) =>
        measurer(settings, 'peers/rpc.js', name, link, figure);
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
    const rows = (title: string, size: number, atLeast: number): Promise<Row[]> => {
      const run = { test: 'read-bw', size, adapter: 'soft', link: 'shm' } as const;
      const peer = {
        name: 'read-bw',
        unit: 'MiB/s',
        measure: () => perf(settings, 'mebibytesPerSecond', run),
      };
      const measure = (kind: string): (() => Promise<number>) =>
        measurer(settings, 'peers/remote-reads.js', kind, `${size}`);
      return compare(settings.pairs, peer, [
        { figure: `${title}, allocated`, target: { atLeast }, measure: measure('allocated') },
        { figure: `${title}, your own array`, measure: measure('own') },
      ]);
    };
    return [...(await rows('1 MiB', 2 ** 20, 0.9)), ...(await rows('256 × 4 KiB', 4096, 0.8))];
  },
};
