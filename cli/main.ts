#!/usr/bin/env node
/** The `udapl` command. */
import { createRequire } from 'node:module';
import { Command } from 'commander';
import { DatError } from '../dat/index.js';
import { checkPlatform } from '../ffi/native.js';
import { printable } from '../support/printable.js';
import { countersCommand } from './counters.js';
import { doctorCommand } from './doctor.js';
import { fabricCommand } from './fabric.js';
import { infoCommand } from './info.js';
import { perfCommand } from './perf.js';
import { rdsPingCommand } from './rds-ping.js';
import { runCommand } from './run.js';
import { CommandError } from './terminal.js';
import { verifyCommand } from './verify.js';

const { version } = createRequire(import.meta.url)('udapl/package.json') as { version: string };

const program = new Command('udapl')
  .description('RDMA for Node.js')
  .version(version)
  .enablePositionalOptions()
  .hook('preAction', checkPlatform)
  .addCommand(infoCommand())
  .addCommand(doctorCommand())
  .addCommand(verifyCommand(version))
  .addCommand(fabricCommand())
  .addCommand(countersCommand())
  .addCommand(rdsPingCommand())
  .addCommand(perfCommand())
  .addCommand(runCommand());

// A reader that closes the pipe early, such as `head`, is not a failure.
process.stdout.on('error', (error: NodeJS.ErrnoException) => {
  if (error.code !== 'EPIPE') throw error;
});

try {
  await program.parseAsync();
} catch (error) {
  if (!(error instanceof CommandError || error instanceof DatError)) throw error;
  console.error(`error: ${error.message.split('\n').map(printable).join('\n')}`);
  process.exitCode = 1;
}
