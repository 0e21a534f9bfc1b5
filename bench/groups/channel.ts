/**
 * The channel against other ways to pass messages. Like is compared with like: both receivers keep
 * each message's memory, or both reuse a buffer.
 */
import {
  type Group,
  interleave,
  type Row,
  rowOf,
  type Settings,
  type Target,
} from '../comparison.js';
import { launch, MPICH_PACKAGES, withMpich } from '../mpi-programs.js';
import type { Kind, Plan } from '../peers/messages/end.js';
import type { Figure } from '../peers/messages/exchanges.js';
import { pathOf, run, scriptAtBothEnds } from '../programs.js';
import { ZEROMQ } from '../requirements.js';
import type { Unit } from '../units.js';

type Link = Plan['link'];

interface Work {
  readonly figure: Figure;
  readonly size: number;
  readonly title: string;
  readonly unit: Unit;
}

interface Program {
  readonly name: string;
  readonly measure: (settings: Settings, work: Work) => Promise<number>;
}

/** Makes a row for each of ours against each peer. */
interface Comparison {
  readonly work: Work;
  readonly ours: readonly Program[];
  readonly peers: readonly Program[];
  readonly target?: Target;
}

const ROUND_TRIP: Work = {
  figure: 'round-trip',
  size: 64,
  title: '64-byte round trip',
  unit: 'µs',
};
const RATE_64: Work = { figure: 'rate', size: 64, title: '64-byte rate', unit: 'messages/s' };
const RATE_2000: Work = { ...RATE_64, size: 2000, title: '2,000-byte rate' };
const BANDWIDTH: Work = { figure: 'bandwidth', size: 2 ** 20, title: '1 MiB', unit: 'MiB/s' };

const LINKS = ['tcp', 'shm'] as const;

const program = (name: string, kind: Kind, link: Link): Program => ({
  name,
  measure: (settings, { figure, size }) =>
    scriptAtBothEnds(settings, 'peers/messages.js', kind, link, figure, `${size}`),
});

const handlers = (link: Link): Program => program(link, 'channel', link);
const awaiting = (link: Link): Program => program(`await, ${link}`, 'channel-await', link);
const kept = (link: Link): Program => program(`kept, ${link}`, 'channel', link);
const borrowed = (link: Link): Program => program(`borrowed, ${link}`, 'channel-borrow', link);

const NET = program('node:net', 'net', 'tcp');
const NET_PACKED = program('node:net, packed by hand', 'net-packed', 'tcp');
const NET_AWAIT = program('node:net', 'net-await', 'tcp');
const NET_ONREAD = program('node:net, onread', 'net-borrow', 'tcp');
const UNIX_AWAIT = program('node:net, Unix', 'net-await', 'shm');
const UNIX_ONREAD = program('node:net, Unix, onread', 'net-borrow', 'shm');

const MPICH: Program = {
  name: 'MPICH, 96 bytes',
  measure: (settings) =>
    withMpich(async (peer) => (await launch(settings, peer, ['ping-pong-96']))[0]),
};

const MESSAGE_PORT: Program = {
  name: 'MessagePort',
  async measure({ cpus }, { figure, size }) {
    const command = [process.execPath, pathOf('peers/message-port.js'), figure, `${size}`];
    return Number(await run(['taskset', '-c', `${cpus[0]}`, ...command, `${cpus[1]}`]));
  },
};

async function rowsOf(
  settings: Settings,
  { work, ours, peers, target }: Comparison,
): Promise<Row[]> {
  const values = await interleave(
    settings.pairs,
    [...peers, ...ours].map(({ measure }) => ({ measure: () => measure(settings, work) })),
  );
  return peers.flatMap((peer, p) =>
    ours.map(({ name }, i) => {
      const row = { figure: `${work.title}, ${name}`, target };
      return rowOf(row, values[peers.length + i], { name: peer.name, unit: work.unit }, values[p]);
    }),
  );
}

const group = (about: Omit<Group, 'run'>, comparisons: readonly Comparison[]): Group => ({
  ...about,
  async run(settings) {
    const rows = [];
    for (const comparison of comparisons) rows.push(...(await rowsOf(settings, comparison)));
    return rows;
  },
});

export const channelGroups: readonly Group[] = [
  group(
    {
      name: 'channel-shm',
      title: 'udapl/channel over shared memory, against MPICH and a Unix socket',
      needs: MPICH_PACKAGES,
    },
    [
      { work: ROUND_TRIP, ours: [awaiting('shm')], peers: [MPICH], target: { atMost: 2 } },
      { work: RATE_64, ours: [awaiting('shm')], peers: [UNIX_AWAIT], target: { atLeast: 2 } },
      { work: RATE_2000, ours: [awaiting('shm')], peers: [UNIX_AWAIT], target: { atLeast: 3 } },
      { work: BANDWIDTH, ours: [borrowed('shm')], peers: [UNIX_ONREAD] },
    ],
  ),
  group(
    {
      name: 'channel-flat',
      title: 'a flat bound on the rate of udapl/channel, against a Unix socket',
      needs: {},
    },
    [RATE_64, RATE_2000].map((work) => ({
      work,
      ours: [program('await, flat', 'flat', 'shm')],
      peers: [UNIX_AWAIT],
    })),
  ),
  group({ name: 'channel-tcp', title: 'udapl/channel over TCP, against node:net', needs: {} }, [
    { work: ROUND_TRIP, ours: [awaiting('tcp')], peers: [NET_ONREAD] },
    { work: RATE_64, ours: [awaiting('tcp')], peers: [NET_AWAIT], target: { atLeast: 1 } },
    { work: RATE_2000, ours: [awaiting('tcp')], peers: [NET_AWAIT], target: { atLeast: 1 } },
    { work: BANDWIDTH, ours: [borrowed('tcp')], peers: [NET_ONREAD], target: { atLeast: 1 } },
  ]),
  group({ name: 'channel', title: 'udapl/channel with handlers, against node:net', needs: {} }, [
    { work: ROUND_TRIP, ours: LINKS.map(handlers), peers: [NET_ONREAD] },
    { work: RATE_64, ours: LINKS.map(handlers), peers: [NET, NET_PACKED] },
  ]),
  group(
    { name: 'channel-kept', title: 'large messages that are kept, against node:net', needs: {} },
    [{ work: BANDWIDTH, ours: LINKS.map(kept), peers: [NET] }],
  ),
  group(
    { name: 'message-port', title: "udapl/channel, against a worker's MessagePort", needs: {} },
    [ROUND_TRIP, RATE_64, RATE_2000].map((work) => ({
      work,
      ours: [awaiting('shm')],
      peers: [MESSAGE_PORT],
    })),
  ),
  group(
    { name: 'zeromq', title: 'udapl/channel, against zeromq.js', needs: {}, extras: [ZEROMQ] },
    LINKS.flatMap((link) => {
      const peer = program(`zeromq.js, ${link === 'shm' ? 'ipc' : 'tcp'}`, 'zeromq', link);
      return [ROUND_TRIP, RATE_64].map((work) => ({ work, ours: [awaiting(link)], peers: [peer] }));
    }),
  ),
];
