/** What happens only where the kernel preempts a system call. The checks are in verbs/preempted.js. */
import { declareChecks, sharedRun } from './lab.js';
import { checks } from './verbs/preempted.js';

// The switch toggles static keys, which is safe only on one CPU: see README.md.
const command = `mount -t debugfs none /sys/kernel/debug &&
  echo full >/sys/kernel/debug/sched/preempt &&
  node test/lab/verbs/run-preempted.js`;

declareChecks(Object.keys(checks), sharedRun(command, { env: { RDMA_LAB_CPUS: '1' } }));
