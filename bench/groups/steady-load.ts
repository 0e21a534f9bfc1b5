import { figure, type Group, interleave, type Row, rowOf, type Settings } from '../comparison.js';
import type { Kind, Plan } from '../peers/messages/end.js';
import { freePort, pathOf, runPair } from '../programs.js';

/** Messages a second. The highest is first, to warm up the JIT. */
const RATES = [10_000, 1000];

async function measure(settings: Settings, kind: Kind, link: Plan['link']): Promise<number[]> {
  const port = await freePort();
  const program = [process.execPath, pathOf('peers/steady-load.js'), kind, link];
  const [server, client] = ['server', 'client'].map((role) => [
    ...program,
    role,
    port,
    ...RATES.map(String),
  ]);
  return JSON.parse(await runPair(settings, { server, ready: /listening/, client })) as number[];
}

async function rowsFor(settings: Settings, link: Plan['link']): Promise<Row[]> {
  const [theirs, ours] = await interleave(
    settings.pairs,
    (['net', 'channel-await'] as const).map((kind) => ({
      measure: () => measure(settings, kind, link),
    })),
  );
  const peer = { name: link === 'shm' ? 'node:net, Unix' : 'node:net', unit: '% of a core' };
  return RATES.map((rate, i) => {
    const column = (runs: number[][]): number[] => runs.map((percentages) => percentages[i]);
    const row = { figure: `${figure(rate)} messages a second, ${link}`, target: { atMost: 1.5 } };
    return rowOf(row, column(ours), peer, column(theirs));
  });
}

export const steadyLoad: Group = {
  name: 'steady-load',
  title: "the processor time of a channel's receiver at a steady rate, against node:net",
  needs: {},
  run: async (settings) => [
    ...(await rowsFor(settings, 'shm')),
    ...(await rowsFor(settings, 'tcp')),
  ],
};
