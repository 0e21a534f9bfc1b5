/** `udapl run`: starts the ranks of a job on this machine, like mpiexec. */
import { existsSync } from 'node:fs';
import { availableParallelism } from 'node:os';
import { resolve } from 'node:path';
import { Command, Option } from 'commander';
import { printable } from '../support/printable.js';
import { Launcher } from './run/launcher.js';
import { CommandError, integerBetween } from './terminal.js';

const MAX_RANKS = 1024;
const DEFAULT_GRACE_MS = 3000;

interface Options {
  readonly ranks: number;
  readonly prefix?: boolean;
  readonly exec?: boolean;
  readonly grace: number;
}

export function runCommand(): Command {
  return new Command('run')
    .description('run a udapl/mpi script as several ranks on this machine')
    .argument('<script>', 'what each rank runs')
    .argument('[arguments...]', "the script's own")
    .addOption(
      new Option('-n, --ranks <count>', 'how many ranks')
        .argParser(integerBetween(1, MAX_RANKS))
        .default(availableParallelism(), 'one for each processor'),
    )
    .option('--prefix', 'start each line of output with its rank')
    .option('--exec', 'the script is a program to run by itself, not with Node')
    .option(
      '--grace <ms>',
      'how long ranks have to end after one has failed',
      integerBetween(0, 2 ** 31 - 1),
      DEFAULT_GRACE_MS,
    )
    .passThroughOptions()
    .action(async (script: string, args: string[], options: Options) => {
      const { ranks: size, prefix = false, grace } = options;
      const command = [...(options.exec ? [script] : withNode(script)), ...args];
      const failure = await new Launcher({ size, command, prefix, grace }).run();
      if (failure === undefined) return;
      console.error(`error: rank ${failure.rank} ${printable(failure.cause)}`);
      process.exitCode = failure.status;
    });
}

function withNode(script: string): string[] {
  if (!existsSync(script)) throw new CommandError(`There is no script ${JSON.stringify(script)}`);
  return [process.execPath, resolve(script)];
}
