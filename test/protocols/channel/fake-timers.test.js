import { execFile } from 'node:child_process';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import test from 'ava';

const PROGRAM = fileURLToPath(new URL('fake-timers.js', import.meta.url));

for (const runner of ['node:test', 'vitest']) {
  for (const [when, link] of Object.entries({ before: 'tcp', after: 'shm' })) {
    test(`messages move under the timers of ${runner}, faked ${when} the import`, async (t) => {
      const options = { timeout: 90_000, env: { ...process.env, UDAPL_LINKS: link } };
      const { stdout } = await promisify(execFile)(
        process.execPath,
        [PROGRAM, runner, when],
        options,
      );
      t.is(stdout, 'done\n');
    });
  }
}
