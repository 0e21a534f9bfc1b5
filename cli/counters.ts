/** `udapl counters`: the error and traffic counters of an InfiniBand port, like perfquery. */
import { Command } from 'commander';
import { MAX_LID, MAX_PORT } from '../mad/arguments.js';
import type { MadPort, MadWaitOptions } from '../mad/index.js';
import {
  type LocalPortOptions,
  throughLocalPort,
  withLocalPortOptions,
} from './fabric/local-port.js';
import { CommandError, integerBetween, printJson, printTable } from './terminal.js';

interface Options extends LocalPortOptions {
  readonly extended?: boolean;
  readonly reset?: boolean;
}

export function countersCommand(): Command {
  return withLocalPortOptions(new Command('counters'))
    .description('read the counters of an InfiniBand port')
    .argument('[lid]', "the node (default: this machine's port)", integerBetween(1, MAX_LID))
    .argument('[port]', 'its port; needed for a switch', integerBetween(0, MAX_PORT))
    .option('--extended', 'read the 64-bit traffic counters instead')
    .option('--reset', 'set the counters to zero after reading them')
    .action(async (lid: number | undefined, port: number | undefined, options: Options) => {
      const result = await throughLocalPort(options, async (local, wait) => {
        const chosen = await choosePort(local, lid, port, wait);
        const read = options.extended ? 'extendedPortCounters' : 'portCounters';
        const { reset } = options;
        const counters = await local[read]({ lid: chosen.lid }, chosen.port, { ...wait, reset });
        return { ...chosen, counters };
      });
      const counts = Object.entries(result.counters) as [string, number | bigint][];
      if (options.json) {
        // A JSON number cannot hold 64 bits.
        const safe = counts.map(([name, n]) => [name, typeof n === 'bigint' ? `${n}` : n] as const);
        printJson({ ...result, counters: Object.fromEntries(safe) });
      } else {
        const rows = counts.map(([name, count]) => [name, count.toLocaleString('en')]);
        printTable([`LID ${result.lid} port ${result.port}`, 'Count'], rows);
      }
    });
}

async function choosePort(
  local: MadPort,
  lid: number | undefined,
  port: number | undefined,
  wait: MadWaitOptions,
): Promise<{ lid: number; port: number }> {
  if (local.lid === 0) {
    throw new CommandError(
      `Local port ${local.number} has no LID, and counters travel by LID. On InfiniBand, run a ` +
        'subnet manager such as opensm; on RoCE, use "rdma statistic"',
    );
  }
  if (lid === undefined) return { lid: local.lid, port: local.number };
  if (port !== undefined) return { lid, port };
  const { type, localPort, portCount } = await local.nodeInfo({ lid }, wait);
  if (type !== 'switch') return { lid, port: localPort };
  throw new CommandError(`LID ${lid} is a switch; name one of its ports, from 1 to ${portCount}`);
}
