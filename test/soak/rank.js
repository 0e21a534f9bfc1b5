/** A process that is a rank of the survivor's job, which lasts as long as the soak. */
import { init } from 'udapl/mpi';
import { converseOverPort } from './conversation.js';
import { Rank } from './traffic/mpi.js';

const orphaned = () => process.exit(1);
process.on('disconnect', orphaned);

const { adapter, address } = JSON.parse(process.argv[2]);
const rank = await Rank.join(await init({ adapter, adapterOptions: { address } }));
converseOverPort(process, {
  start() {},
  work: () => rank.work(),
  rest: () => rank.rest(),
  verify: () => rank.verify(),
  finish: () => rank.finish(),
});
await rank.run();
process.off('disconnect', orphaned).disconnect();
