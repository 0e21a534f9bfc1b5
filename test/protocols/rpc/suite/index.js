/** One suite for every adapter: checks by title, each a function of a rig. */
import calls from './calls.js';
import connections from './connections.js';
import host from './host.js';
import pools from './pools.js';
import processes from './processes.js';
import remoteMemory from './remote-memory.js';
import streams from './streams.js';
import values from './values.js';

export const suite = {
  ...values,
  ...calls,
  ...streams,
  ...connections,
  ...pools,
  ...remoteMemory,
  ...host,
  ...processes,
};
