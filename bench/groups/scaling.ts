/**
 * The groups that measure udapl against itself: beside other work, and with ten times the objects.
 */
import type { Style } from '../../cli/perf/plan.js';
import type { Link } from '../../dat/index.js';
import {
  compare,
  type Group,
  median,
  medianOf,
  type PairedRow,
  type Row,
  type Settings,
} from '../comparison.js';
import { freePort, MEMORY_FLAGS, pathOf, perf, run, runPair } from '../programs.js';
import type { GrowthResult } from '../scaling/growth.js';
import type { PingPongResult } from '../scaling/ping-pong.js';
import type { Unit } from '../units.js';
import { formatted } from '../wording.js';

const LINKS = ['shm', 'tcp'] as const;
const IDLE_COUNT = 1000;
const GROWTH = 10;

async function pingPong(
  settings: Settings,
  link: Link,
  style: Style,
  idleCount: number,
): Promise<PingPongResult> {
  const ports = await Promise.all([freePort(), freePort()]);
  const end = (role: string): string[] => [
    process.execPath,
    pathOf('scaling/ping-pong.js'),
    role,
    ...ports,
    style,
    `${idleCount}`,
  ];
  const commands = { server: end('server'), ready: /listening/, client: end('client') };
  const output = await runPair(settings, commands, { env: { UDAPL_LINKS: link } });
  return JSON.parse(output) as PingPongResult;
}

async function sharingRows(settings: Settings, link: Link): Promise<Row[]> {
  const lateness = { stream: [] as number[], promise: [] as number[] };
  const latency = async (style: keyof typeof lateness, idleCount: number): Promise<number> => {
    const { p50Micros, timerLateMs } = await pingPong(settings, link, style, idleCount);
    if (idleCount === 0) lateness[style].push(timerLateMs);
    return p50Micros;
  };
  const rows: Row[] = [];
  for (const style of ['stream', 'promise'] as const) {
    const alone = { name: 'alone', unit: 'µs', measure: () => latency(style, 0) } as const;
    const besideIdle = {
      figure: `${link}: latency beside 1,000 idle connections, ${style}`,
      target: { atMost: 1.2 },
      measure: () => latency(style, IDLE_COUNT),
    };
    rows.push(...(await compare(settings.pairs, alone, [besideIdle])), {
      figure: `${link}: a timer's lateness, 99th percentile, ${style}`,
      unit: 'ms',
      ours: median(lateness[style]),
      target: { atMost: 5 },
    });
  }
  return rows;
}

async function oneCoreAndKillRows(settings: Settings, link: Link): Promise<Row[]> {
  const oneCore: Settings = { ...settings, cpus: [settings.cpus[0], settings.cpus[0]] };
  const plan = { test: 'send-lat', size: 8, style: 'promise', adapter: 'soft', link } as const;
  const kill = [process.execPath, pathOf('scaling/killed-peer.js')];
  return [
    {
      figure: `${link}: latency with both ends on one core, promise`,
      unit: 'µs',
      ours: await medianOf(settings.pairs, () => perf(oneCore, 'p50Micros', plan)),
    },
    {
      figure: `${link}: from a peer's kill to the last flush`,
      unit: 'ms',
      ours: await medianOf(settings.pairs, async () =>
        Number(await run(kill, { env: { UDAPL_LINKS: link } })),
      ),
      target: { atMost: 1000 },
    },
  ];
}

export const sharing: Group = {
  name: 'sharing',
  title: 'a busy connection beside timers, idle connections and its own peer',
  needs: {},
  async run(settings) {
    const rows = [];
    for (const link of LINKS) {
      rows.push(
        ...(await sharingRows(settings, link)),
        ...(await oneCoreAndKillRows(settings, link)),
      );
    }
    return rows;
  },
};

async function growthRows(
  { pairs }: Settings,
  link: Link,
  kind: 'connections' | 'regions',
  few: number,
): Promise<Row[]> {
  const grow = async (count: number, field: keyof GrowthResult): Promise<number> => {
    const flags = field === 'ms' ? [] : MEMORY_FLAGS;
    const command = [process.execPath, ...flags, pathOf('scaling/growth.js'), kind, `${count}`];
    return (JSON.parse(await run(command, { env: { UDAPL_LINKS: link } })) as GrowthResult)[field];
  };
  const many = few * GROWTH;
  const compareGrowth = async (
    field: keyof GrowthResult,
    unit: Unit,
    what: string,
  ): Promise<PairedRow> => {
    const peer = { name: `for ${formatted(few)}`, unit, measure: () => grow(few, field) };
    const [row] = await compare(pairs, peer, [
      {
        figure: `${link}: ${what} ${formatted(many)} ${kind}`,
        target: { atMost: GROWTH },
        measure: () => grow(many, field),
      },
    ]);
    return { ...row, scale: GROWTH };
  };
  const time = await compareGrowth('ms', 'ms', 'making and closing');
  const memory = await compareGrowth('kibibytes', 'KiB', 'the memory of');
  if (kind === 'regions') return [time, memory];
  const figure = `${link}: an idle connection, both ends`;
  return [time, memory, { figure, unit: 'KiB', ours: memory.ours / many, target: { atMost: 256 } }];
}

export const growth: Group = {
  name: 'growth',
  title: 'ten times as many connections and regions',
  needs: {},
  async run(settings) {
    const rows = [];
    for (const link of LINKS) {
      rows.push(...(await growthRows(settings, link, 'connections', 100)));
      rows.push(...(await growthRows(settings, link, 'regions', 1000)));
    }
    return rows;
  },
};
