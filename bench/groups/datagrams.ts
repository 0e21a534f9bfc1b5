import { compare, type Group, type Settings } from '../comparison.js';
import { freePort, pathOf, runPair } from '../programs.js';

async function pingPong(settings: Settings, library: 'dgram' | 'udapl'): Promise<number> {
  const program = [process.execPath, pathOf('peers/datagram-ping-pong.js'), library];
  const port = await freePort();
  const [server, client] = ['server', 'client'].map((role) => [...program, role, port]);
  return Number(await runPair(settings, { server, ready: /listening/, client }));
}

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
