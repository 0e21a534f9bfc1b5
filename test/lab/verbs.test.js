/** The verbs provider on real devices. The checks are in verbs/, and share one boot. */
import { declareChecks, sharedRun } from './lab.js';
import { checks } from './verbs/checks.js';

declareChecks(Object.keys(checks), sharedRun('node test/lab/verbs/run.js'));
