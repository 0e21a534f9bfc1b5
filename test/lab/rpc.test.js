/** The RPC suite on RDMA devices, one to a host. */
import { suite } from '../protocols/rpc/suite/index.js';
import { declareChecks, labTest, sharedRun } from './lab.js';

const run = sharedRun('node test/lab/rpc/run.js rxe0', { peer: 'node test/lab/rpc/run.js siw0' });

declareChecks(
  Object.keys(suite).flatMap((title) => [`rxe0: ${title}`, `siw0: ${title}`]),
  run,
);

labTest('both hosts end by themselves', async (t) => {
  const { status, output } = await run();
  t.is(status, 0, output.slice(-4000));
});
