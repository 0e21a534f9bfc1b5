/** The verbs provider on real devices. The checks are in verbs/, and share one boot. */
import { declareChecks, sharedRun } from './lab.js';
import { checks } from './verbs/checks.js';

declareChecks(checks, sharedRun('node test/lab/verbs/run.js', { timeout: 420_000 }));
