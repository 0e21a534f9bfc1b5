/** `udapl run`: starts the ranks of a job on this machine, like mpiexec. */
import { existsSync } from 'node:fs';
import { availableParallelism } from 'node:os';
import { resolve } from 'node:path';
import { fileURLToPath } from 'node:url';
import { Command, InvalidArgumentError, Option } from 'commander';
import { printable } from '../support/printable.js';
import { Launcher } from './run/launcher.js';
import { CommandError, integerBetween } from './terminal.js';

const MAX_RANKS = 1024;
const DEFAULT_GRACE_MS = 3000;
const PRELOAD = fileURLToPath(new URL('../../cli/run/preload.cjs', import.meta.url));

interface Options {
  readonly ranks: number;
  readonly prefix?: boolean;
  readonly exec?: boolean;
  readonly grace: number;
  readonly nodeOption?: string[];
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
    .addOption(
      new Option('--node-option <flag>', 'a flag for Node, such as --expose-gc; may be repeated')
        .argParser((flag, flags: string[] | undefined) => [...(flags ?? []), checkNodeFlag(flag)])
        .conflicts('exec'),
    )
    .option(
      '--grace <ms>',
      'how long ranks have to end after one has failed',
      integerBetween(0, 2 ** 31 - 1),
      DEFAULT_GRACE_MS,
    )
    .passThroughOptions()
    .action(async (script: string, args: string[], options: Options) => {
      const { ranks: size, prefix = false, grace } = options;
      const command = [
        ...(options.exec ? [script] : withNode(script, options.nodeOption)),
        ...args,
      ];
      const failure = await new Launcher({ size, command, prefix, grace }).run();
      if (failure === undefined) return;
      const { rank, cause, signal } = failure;
      const what = signal ? `the job was ended by ${signal}` : `rank ${rank} ${printable(cause)}`;
      console.error(failure.status === 0 ? what : `error: ${what}`);
      process.exitCode = failure.status;
    });
}

/** Anything but a flag would be taken for the script. */
function checkNodeFlag(flag: string): string {
  if (/^--?[^-]/.test(flag)) return flag;
  throw new InvalidArgumentError('It must be one flag, with any value after "=": --import=tsx.');
}

function withNode(script: string, flags: string[] = []): string[] {
  if (!existsSync(script)) throw new CommandError(`There is no script ${JSON.stringify(script)}`);
  return [process.execPath, `--require=${PRELOAD}`, ...flags, resolve(script)];
}
