import { STYLES } from '../../cli/perf/plan.js';
import { compare, type Group, type Settings } from '../comparison.js';
import { freePort, pathOf, perf, runPair } from '../programs.js';

async function pingPong(settings: Settings): Promise<number> {
  const port = await freePort();
  const end = (role: string): string[] => [
    process.execPath,
    pathOf('peers/net-ping-pong.js'),
    role,
    port,
  ];
  return Number(
    await runPair(settings, { server: end('server'), ready: /listening/, client: end('client') }),
  );
}

export const net: Group = {
  name: 'net',
  title: 'the software device over TCP, against a node:net ping-pong',
  needs: {},
  run: (settings) =>
    compare(
      settings.pairs,
      { name: 'node:net', unit: 'µs', measure: () => pingPong(settings) },
      STYLES.map((style) => ({
        figure: `8-byte send latency, ${style}`,
        target: { atMost: 1 / 3 },
        measure: () =>
          perf(settings, 'p50Micros', {
            test: 'send-lat',
            size: 8,
            style,
            adapter: 'soft',
            link: 'tcp',
          }),
      })),
    ),
};
