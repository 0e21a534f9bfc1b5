/** Connects to itself with few descriptors to spare, and prints how each attempt went. */
import { openAdapter } from 'udapl';
import { connect } from '../../helpers.js';
import { leaveDescriptors } from './scarcity.js';

async function attempt(links, spare) {
  const ia = openAdapter('soft', { links });
  const pz = ia.createProtectionZone();
  const client = pz.createEndpoint();
  const server = pz.createEndpoint();
  // A listener takes two.
  const restore = leaveDescriptors(2 + spare);
  const outcome = await connect(client, server).then(
    () => client.link,
    ({ reason, message }) => `${reason}: ${message}`,
  );
  restore();
  ia.close();
  await new Promise(setImmediate);
  return outcome;
}

// With three, both ends have their socket, and the listener lacks room for one of the two files.
const outcomes = {
  declined: await attempt(['shm'], 3),
  noSocket: await attempt(['shm'], 0),
  noMailbox: await attempt(['shm'], 1),
  fallback: await attempt(['shm', 'tcp'], 3),
};
console.log(JSON.stringify(outcomes));
