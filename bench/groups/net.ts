import { STYLES } from '../../cli/perf/plan.js';
import { compare, type Group } from '../comparison.js';
import { perf, scriptAtBothEnds } from '../programs.js';

export const net: Group = {
  name: 'net',
  title: 'the software device over TCP, against a node:net ping-pong',
  needs: {},
  run: (settings) =>
    compare(
      settings.pairs,
      {
        name: 'node:net',
        unit: 'µs',
        measure: () => scriptAtBothEnds(settings, 'peers/net-ping-pong.js'),
      },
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
