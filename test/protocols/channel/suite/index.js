/** One suite for every adapter: checks by title, each a function of a rig. */
import closing from './closing.js';
import connecting from './connecting.js';
import flow from './flow.js';
import growth from './growth.js';
import host from './host.js';
import memory from './memory.js';
import messages from './messages.js';
import oneSided from './one-sided.js';
import peers from './peers.js';
import processes from './processes.js';

export const suite = {
  ...messages,
  ...memory,
  ...oneSided,
  ...flow,
  ...growth,
  ...connecting,
  ...closing,
  ...peers,
  ...host,
  ...processes,
};
