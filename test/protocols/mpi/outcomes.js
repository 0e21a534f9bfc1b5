/** What a job's output must show, under any launcher. */
import { readFileSync } from 'node:fs';
import { fileURLToPath } from 'node:url';
import { until } from '../../helpers.js';

export const programPath = (name) => fileURLToPath(new URL(`programs/${name}.js`, import.meta.url));

function isRunning(pid) {
  try {
    return !/\) [ZX] /.test(readFileSync(`/proc/${pid}/stat`, 'utf8'));
  } catch {
    return false;
  }
}

/** The ranks of programs/fail.js print their process ids. A killed one may take a moment to go. */
export async function leavesNoProcess(t, stdout) {
  const pids = [...stdout.matchAll(/pid (\d+)/g)].map(([, pid]) => pid);
  t.true(pids.length > 0, stdout);
  await until(() => !pids.some(isRunning), 20);
}

const PUBLISHED_SUMS = [-3.24783465203474e3, -6.958407078382297e3];

/** By example, a check of what it prints. */
export const EXAMPLES = {
  cg(t, output, ranks, adapter) {
    const said = new RegExp(
      `points: ${ranks} ranks on ${adapter}\n` +
        'A grid of (\\d+) by (\\d+) converged in (\\d+) iterations\nThe largest error is (\\S+),',
    );
    t.regex(output, said);
    const [rows, columns, iterations, error] = said.exec(output).slice(1).map(Number);
    t.is(rows * columns, ranks);
    t.true(iterations > 0 && error < 1e-6, output);
  },
  ep(t, output, ranks, adapter) {
    t.regex(output, new RegExp(`EP class S: ${ranks} ranks on ${adapter}\n`));
    const sums = /^sums (\S+) (\S+)$/m.exec(output).slice(1);
    sums.forEach((sum, i) => t.true(Math.abs(sum / PUBLISHED_SUMS[i] - 1) < 1e-8, sum));
  },
  heat(t, output, ranks, adapter) {
    t.regex(
      output,
      new RegExp(`steps: ${ranks} ranks on ${adapter}\nThe result equals the serial`),
    );
  },
  sort(t, output, ranks, adapter) {
    const said = new RegExp(
      `sort of (\\d+) keys: ${ranks} ranks on ${adapter}\n.* in runs of (.*)`,
    );
    t.regex(output, said);
    const [, total, runs] = said.exec(output);
    const shares = runs.split(', ').map(Number);
    t.is(shares.length, ranks);
    t.is(
      shares.reduce((a, b) => a + b),
      Number(total),
    );
    t.true(Math.max(...shares) <= Math.max((2 * total) / ranks, ranks), runs);
  },
};
