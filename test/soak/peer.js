/**
 * A process that exchanges traffic with the survivor until it is killed. Any other end is a fault.
 */
import { connect } from 'udapl/channel';
import { STALL_MS } from './faults.js';
import { Participant } from './participant.js';

process.on('disconnect', () => process.exit(1));

const { controlServer, addresses, ...settings } = JSON.parse(process.argv[2]);
const participant = await Participant.open(settings);
const never = new Promise(() => {});
participant.admit(addresses, never);
process.send('started');

// The survivor detects this process's death by the end of this channel.
const control = await connect({
  adapter: participant.adapter,
  ...controlServer,
  timeout: STALL_MS,
});
await control.send(Buffer.from(JSON.stringify(participant.addresses)));
await control.receive();
const verified = new Promise((resolve) => participant.visit(addresses, never, resolve));
await Promise.all([verified, control.receive()]);
process.send('verified');
