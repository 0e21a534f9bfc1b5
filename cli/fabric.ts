/**
 * `udapl fabric`: the nodes of an InfiniBand subnet, and the cables between them, like
 * ibnetdiscover.
 */
import { Command } from 'commander';
import { discoverFabric, type Fabric, type FabricPort } from '../mad/index.js';
import { printable } from '../support/printable.js';
import {
  type LocalPortOptions,
  throughLocalPort,
  withLocalPortOptions,
} from './fabric/local-port.js';
import { printJson } from './terminal.js';

export function fabricCommand(): Command {
  return withLocalPortOptions(new Command('fabric'))
    .description('list the nodes and cables of the InfiniBand subnet')
    .action(async (options: LocalPortOptions) => {
      const fabric = await throughLocalPort(options, discoverFabric);
      if (options.json) printJson(fabric);
      else print(fabric);
      for (const problem of fabric.problems) console.error(`error: ${printable(problem)}`);
      if (fabric.problems.length > 0) process.exitCode = 1;
    });
}

/** Prints plain lines rather than a table, since a subnet can have tens of thousands of ports. */
function print({ nodes }: Fabric): void {
  const names = new Map(
    nodes.map(({ guid, description }) => [
      guid,
      `${guid} ${printable(JSON.stringify(description))}`,
    ]),
  );
  const line = ({ number, lid, state, width, speed, peer }: FabricPort): string => {
    const link = state === 'down' ? '' : `LID ${`${lid}`.padEnd(5)} ${width}x ${speed}`;
    const cable =
      peer === undefined ? '' : `  to port ${peer.port} of ${names.get(peer.guid) ?? ''}`;
    return `  port ${`${number}`.padEnd(3)} ${state.padEnd(12)} ${link}${cable}`.trimEnd();
  };
  for (const { type, guid, ports } of nodes) {
    console.log([`${type} ${names.get(guid) ?? ''}`, ...ports.map(line), ''].join('\n'));
  }
  const count = (type: string): number => nodes.filter((node) => node.type === type).length;
  console.log(
    `Nodes: ${nodes.length} (switches: ${count('switch')}, adapters: ${count('adapter')})`,
  );
}
