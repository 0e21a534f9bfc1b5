/** `udapl doctor`: what keeps RDMA from working on this machine, and what to do about it. */
import { Command } from 'commander';
import { kernelDevices } from '../provider/verbs/discovery.js';
import { printable } from '../support/printable.js';
import { checkAdapter } from './doctor/adapter.js';
import type { Finding } from './doctor/finding.js';
import { checkRegistry } from './doctor/registry.js';
import { checkSystem } from './doctor/system.js';
import { integerBetween, printJson } from './terminal.js';

interface Options {
  readonly adapter?: string;
  readonly timeout: number;
  readonly json?: boolean;
}

const SOFT = 'soft';

export function doctorCommand(): Command {
  return new Command('doctor')
    .description('find what keeps RDMA from working, and try a transfer on each adapter')
    .option('--adapter <name>', 'the one adapter that has to work (default: UDAPL_ADAPTER, or all)')
    .option('--timeout <ms>', 'for each step of a transfer', integerBetween(1, 3_600_000), 10_000)
    .option('--json', 'print JSON')
    .action(async ({ adapter = process.env.UDAPL_ADAPTER, timeout, json }: Options) => {
      const findings = await examine(adapter === '' ? undefined : adapter, timeout);
      const ok = findings.every(({ status }) => status !== 'failed');
      if (json) printJson({ ok, findings });
      else print(findings);
      if (!ok) process.exitCode = 1;
    });
}

async function examine(wanted: string | undefined, timeout: number): Promise<Finding[]> {
  if (wanted === SOFT) return checkAdapter(SOFT, timeout);
  const { findings, usable, complete } = checkSystem(wanted);
  if (complete) findings.push(...checkRegistry());
  // `checkSystem` has reported each unusable device, and opening one would repeat that finding.
  const diagnosed = (name: string): boolean =>
    kernelDevices().includes(name) && !usable.includes(name);
  for (const name of wanted === undefined ? [...usable, SOFT] : [wanted]) {
    if (!diagnosed(name)) findings.push(...(await checkAdapter(name, timeout)));
  }
  return findings;
}

function print(findings: Finding[]): void {
  const indent = `\n${' '.repeat(9)}`;
  for (const { status, check, adapter, message, remedy } of findings) {
    const subject = adapter === undefined ? check : `${adapter} ${check}`;
    const text = `${subject}: ${message}${remedy === undefined ? '' : `\nRemedy: ${remedy}`}`;
    console.log(`${status.padEnd(8)} ${text.split('\n').map(printable).join(indent)}`);
  }
}
