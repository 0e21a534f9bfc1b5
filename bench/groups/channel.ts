import {
  compare,
  type Contender,
  type Group,
  type Row,
  type Settings,
  type Target,
} from '../comparison.js';
import type { Kind } from '../peers/messages/end.js';
import type { Figure } from '../peers/messages.js';
import { bothEnds, freePort, pathOf } from '../programs.js';

interface Comparison {
  readonly figure: Figure;
  readonly peer: readonly [kind: Kind, name: string];
  /** `targets` apply to the first of these only. */
  readonly ours: readonly (readonly [kind: Kind, title: string])[];
  readonly targets?: Record<'tcp' | 'shm', Target>;
}

const UNITS: Record<Figure, string> = {
  'round-trip': 'µs',
  rate: 'messages/s',
  bandwidth: 'MiB/s',
};
const FASTER = { tcp: { atLeast: 1 }, shm: { atLeast: 3 } };

/**
 * Like is compared with like: both receivers keep each message's memory, or both reuse a buffer.
 */
const COMPARISONS: readonly Comparison[] = [
  {
    figure: 'round-trip',
    peer: ['net-borrow', 'node:net'],
    ours: [
      ['channel', '64-byte round trip'],
      ['channel-await', '64-byte round trip, await'],
    ],
    targets: { tcp: { atMost: 1 / 3 }, shm: { atMost: 1 / 10 } },
  },
  {
    figure: 'rate',
    peer: ['net', 'node:net'],
    ours: [
      ['channel', '64-byte rate'],
      ['channel-await', '64-byte rate, await'],
    ],
    targets: FASTER,
  },
  {
    figure: 'rate',
    peer: ['net-packed', 'node:net, packed by hand'],
    ours: [['channel', '64-byte rate']],
  },
  {
    figure: 'bandwidth',
    peer: ['net', 'node:net'],
    ours: [['channel', '1 MiB, kept']],
    targets: FASTER,
  },
  {
    figure: 'bandwidth',
    peer: ['net-borrow', 'node:net, onread'],
    ours: [['channel-borrow', '1 MiB, borrowed']],
    targets: FASTER,
  },
];

async function measure(settings: Settings, kind: Kind, figure: Figure, link = ''): Promise<number> {
  const program = [process.execPath, pathOf('peers/messages.js'), kind, figure];
  return bothEnds(settings, program, [await freePort()], { env: { UDAPL_LINKS: link } });
}

function runComparison(
  settings: Settings,
  { figure, peer, ours, targets }: Comparison,
): Promise<Row[]> {
  const contenders = (['tcp', 'shm'] as const).flatMap((link) =>
    ours.map(([kind, title], index): Contender => ({
      figure: `${title}, ${link}`,
      target: index === 0 ? targets?.[link] : undefined,
      measure: () => measure(settings, kind, figure, link),
    })),
  );
  const [kind, name] = peer;
  const theirs = { name, unit: UNITS[figure], measure: () => measure(settings, kind, figure) };
  return compare(settings.pairs, theirs, contenders);
}

export const channel: Group = {
  name: 'channel',
  title: 'udapl/channel on the software device, against length-prefixed node:net',
  needs: {},
  async run(settings) {
    const rows = [];
    for (const one of COMPARISONS) rows.push(...(await runComparison(settings, one)));
    return rows;
  },
};
