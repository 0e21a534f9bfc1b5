/**
 * For root: a rank that runs as another user, and prints why it cannot join. With `lie`, it takes
 * rank 0 for its own user, which leaves the refusal to rank 0.
 */
import { takeLaunch } from '../../../../dist/protocols/mpi/launch/environment.js';
import { until } from '../../../helpers.js';

const NOBODY = 65534;

process.setuid(NOBODY);
if (process.argv[2] === 'lie') process.geteuid = () => 0;
const launcher = takeLaunch(process.env)({});
void launcher.start().then(() => process.exit(1));
await until(() => /is not this job's/.test(launcher.obstacle));
console.log(launcher.obstacle);
process.exit(0);
