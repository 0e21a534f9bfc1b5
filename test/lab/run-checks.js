import { existsSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';

const TIMEOUT = Number(process.env.CHECK_TIMEOUT ?? 120_000);

/** Inside the lab: runs the checks whose titles match the argument, and prints a line for each. */
export async function runChecks(checks) {
  if (!existsSync('/run/lab/settings')) {
    throw new Error('These checks change the network: run them in the lab');
  }
  const wanted = new RegExp(process.argv[2] ?? '');
  for (const [title, check] of Object.entries(checks)) {
    if (!wanted.test(title)) continue;
    const start = Date.now();
    try {
      const timeout = sleep(TIMEOUT).then(() => Promise.reject(new Error('It timed out')));
      await Promise.race([timeout, (async () => check())()]);
      console.log(`passed: ${title} (${Date.now() - start} ms)`);
    } catch (error) {
      console.log(`FAILED: ${title}\n${error.stack}`);
      process.exitCode = 1;
    }
  }
  process.exit();
}
