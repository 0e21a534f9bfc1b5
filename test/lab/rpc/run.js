/** Inside the lab: `DEVICE [PATTERN]` runs the checks on that device, and prints a line for each. */
import { suite } from '../../protocols/rpc/suite/index.js';
import { Rig } from '../../protocols/rpc/suite/rig.js';
import { runCheck } from '../run-checks.js';

const [device, wanted = ''] = process.argv.slice(2);

for (const [title, check] of Object.entries(suite)) {
  if (title.match(wanted)) await runCheck(`${device}: ${title}`, () => Rig.run(device, check));
}
// After a failure, something may have been left open.
if (process.exitCode) process.exit();
