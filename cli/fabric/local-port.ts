/**
 * The options that `udapl fabric` and `udapl counters` share: the local port, timeout and retries.
 */
import type { Command } from 'commander';
import { MAX_PORT, MAX_RETRIES, MAX_TIMEOUT } from '../../mad/arguments.js';
import { type MadPort, type MadWaitOptions, openMadDevice } from '../../mad/index.js';
import { integerBetween } from '../terminal.js';

export interface LocalPortOptions {
  readonly adapter?: string;
  readonly devicePort?: number;
  readonly timeout?: number;
  readonly retries?: number;
  readonly json?: boolean;
}

export function withLocalPortOptions(command: Command): Command {
  return command
    .option('--adapter <name>', 'the device to ask through (default: the one with the best port)')
    .option('--device-port <n>', "that device's port", integerBetween(0, MAX_PORT))
    .option('--timeout <ms>', 'for each try (default: 1000)', integerBetween(1, MAX_TIMEOUT))
    .option('--retries <n>', 'tries after the first (default: 3)', integerBetween(0, MAX_RETRIES))
    .option('--json', 'print JSON');
}

export async function throughLocalPort<Result>(
  { adapter, devicePort, timeout, retries }: LocalPortOptions,
  query: (port: MadPort, wait: MadWaitOptions) => Promise<Result>,
): Promise<Result> {
  const device = openMadDevice(adapter);
  try {
    return await query(device.port(devicePort), { timeout, retries });
  } finally {
    device.close();
  }
}
