/** Inside the lab, and nowhere else: runs checks, and prints a line for each. */
import { existsSync } from 'node:fs';

if (!existsSync('/run/lab/settings')) {
  throw new Error('These checks change the network: run them in the lab');
}

const TIMEOUT = Number(process.env.CHECK_TIMEOUT ?? 120_000);

export async function runCheck(title, check) {
  const start = Date.now();
  let timer;
  const timeout = new Promise((_, reject) => {
    timer = setTimeout(() => reject(new Error('It timed out')), TIMEOUT);
  });
  try {
    await Promise.race([timeout, check()]);
    console.log(`passed: ${title} (${Date.now() - start} ms)`);
  } catch (error) {
    console.log(`FAILED: ${title}\n${error.stack}`);
    process.exitCode = 1;
  } finally {
    clearTimeout(timer);
  }
}

/** Runs those whose titles match the argument, and ends the process. */
export async function runChecks(checks) {
  const wanted = new RegExp(process.argv[2] ?? '');
  for (const [title, check] of Object.entries(checks)) {
    if (wanted.test(title)) await runCheck(title, check);
  }
  process.exit();
}
