/** `udapl/cm` on real devices, and with Debian's programs on host 2. The checks are in cm/. */
import { checks } from './cm/checks.js';
import { declareChecks, sharedRun } from './lab.js';

const peer = 'test/lab/cm/serve-jobs';
declareChecks(Object.keys(checks), sharedRun('node test/lab/cm/run.js', { peer }));
