/** The verbs provider on real devices. The checks are in verbs/, and share one boot. */
import { labTest, sharedRun } from './lab.js';
import { checks } from './verbs/checks.js';

const run = sharedRun('node test/lab/verbs/run.js', { timeout: 420_000 });

for (const title of Object.keys(checks)) {
  labTest(title, async (t) => {
    const { output } = await run();
    const failure = output.indexOf(`FAILED: ${title}\n`);
    t.true(output.includes(`passed: ${title} (`), output.slice(Math.max(failure, 0)));
  });
}
