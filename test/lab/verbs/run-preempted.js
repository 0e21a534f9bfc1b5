import { runChecks } from '../run-checks.js';
import { checks } from './preempted.js';

await runChecks(checks);
