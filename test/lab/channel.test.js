/** The channel suite on RDMA devices, one to a host, and then what needs both hosts. */
import { suite } from '../channel/suite/index.js';
import { acrossHosts } from './channel/two-hosts.js';
import { labTest, sharedRun } from './lab.js';

const run = sharedRun('node test/lab/channel/run.js 1', {
  peer: 'node test/lab/channel/run.js 2',
  timeout: 420_000,
});

const onEachDevice = (title) => [`rxe0: ${title}`, `siw0: ${title}`];

for (const title of [...Object.keys(suite).flatMap(onEachDevice), ...Object.keys(acrossHosts)]) {
  labTest(title, async (t) => {
    const { output } = await run();
    const failure = output.indexOf(`FAILED: ${title}\n`);
    t.true(output.includes(`passed: ${title} (`), output.slice(Math.max(failure, 0)));
  });
}

labTest('both hosts end by themselves', async (t) => {
  const { status, output } = await run();
  t.is(status, 0, output.slice(-4000));
});
