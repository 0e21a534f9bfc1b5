import { compareLists, type Group, type Row, type Settings } from '../comparison.js';
import type { Kind, Plan } from '../peers/messages/end.js';
import { freePort, pathOf, runPair } from '../programs.js';
import { formatted } from '../wording.js';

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

function rowsFor(settings: Settings, link: Plan['link']): Promise<Row[]> {
  const name = link === 'shm' ? 'node:net, Unix' : 'node:net';
  return compareLists(
    settings.pairs,
    { name, unit: '% of a core', measure: () => measure(settings, 'net', link) },
    () => measure(settings, 'channel-await', link),
    RATES.map((rate) => ({
      figure: `${formatted(rate)} messages a second, ${link}`,
      target: { atMost: 1.5 },
    })),
  );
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
