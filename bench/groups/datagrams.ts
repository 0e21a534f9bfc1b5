import { compare, type Group, type Settings } from '../comparison.js';
import { scriptAtBothEnds } from '../programs.js';

const pingPong = (settings: Settings, library: 'dgram' | 'udapl'): Promise<number> =>
  scriptAtBothEnds(settings, 'peers/datagram-ping-pong.js', library);

export const datagrams: Group = {
  name: 'datagrams',
  title: 'datagrams on the software device, against a node:dgram ping-pong',
  needs: {},
  run: (settings) =>
    compare(
      settings.pairs,
      { name: 'node:dgram', unit: 'µs', measure: () => pingPong(settings, 'dgram') },
      [{ figure: '8-byte datagram latency, stream', measure: () => pingPong(settings, 'udapl') }],
    ),
};
