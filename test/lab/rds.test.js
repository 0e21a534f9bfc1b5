/** RDS on real devices, and against the kernel's. The checks are in rds/, and share one boot. */
import { declareChecks, sharedRun } from './lab.js';
import { checks } from './rds/checks.js';
import { CONTROL_PORT, KERNEL_HOST } from './rds/kernel.js';

const peer = [
  'gcc -Wall -Werror -o /tmp/kernel-peer test/lab/rds/kernel-peer.c',
  'modprobe rds_rdma',
  `/tmp/kernel-peer ${KERNEL_HOST} ${CONTROL_PORT}`,
].join(' && ');

declareChecks(Object.keys(checks), sharedRun('node test/lab/rds/run.js', { peer }));
