import { STYLES } from '../../cli/perf/plan.js';
import { compare, type Group, type Settings } from '../comparison.js';
import { bothEnds, freePort, pathOf, perf } from '../programs.js';

async function pingPong(settings: Settings): Promise<number> {
  return bothEnds(
    settings,
    [process.execPath, pathOf('peers/net-ping-pong.js')],
    [await freePort()],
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
