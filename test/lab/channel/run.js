/** Inside the lab: `HOST [PATTERN]` runs that host's checks, and prints a line for each. */
import { existsSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { suite } from '../../channel/suite/index.js';
import { Rig } from '../../channel/suite/rig.js';
import { acrossHosts, serveThenVanish } from './two-hosts.js';

if (!existsSync('/run/lab/settings'))
  throw new Error('This changes the network: run it in the lab');

const TIMEOUT_MS = 60_000;
const [host, wanted = ''] = process.argv.slice(2);

async function report(title, check) {
  const start = Date.now();
  try {
    const timeout = sleep(TIMEOUT_MS, new Error('It timed out'), { ref: false });
    await Promise.race([check(), timeout.then((error) => Promise.reject(error))]);
    console.log(`passed: ${title} (${Date.now() - start} ms)`);
  } catch (error) {
    console.log(`FAILED: ${title}\n${error.stack}`);
    process.exitCode = 1;
  }
}

const device = host === '1' ? 'rxe0' : 'siw0';
for (const [title, check] of Object.entries(suite)) {
  if (title.match(wanted)) await report(`${device}: ${title}`, () => Rig.run(device, check));
}
if (host === '2') await serveThenVanish();
else for (const [title, check] of Object.entries(acrossHosts)) await report(title, check);
// After a failure, something may have been left open.
if (process.exitCode) process.exit();
