/** Opens the null device, and prints whether libibverbs was told to protect memory from forks. */
import { openAdapter } from 'udapl';
import { verbs } from '../../../dist/ffi/rdma/verbs.js';

const STATES = ['disabled', 'enabled', 'unneeded'];

openAdapter('null0').close();
console.log(STATES[verbs().ibv_is_fork_initialized()]);
