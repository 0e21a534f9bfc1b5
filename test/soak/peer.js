/** A process that trades with the survivor until it is killed. If it ends otherwise, that is a fault. */
import { connect } from 'udapl/channel';
import { PATIENCE_MS } from './faults.js';
import { Station } from './station.js';

process.on('disconnect', () => process.exit(1));

const { lobby, addresses, ...settings } = JSON.parse(process.argv[2]);
const station = await Station.open(settings);
const never = new Promise(() => {});
station.admit(addresses, never);
process.send('started');

// The end of this channel is how the survivor learns of the death.
const line = await connect({ adapter: station.adapter, ...lobby, timeout: PATIENCE_MS });
await line.send(Buffer.from(JSON.stringify(station.addresses)));
await line.receive();
const proved = new Promise((resolve) => station.visit(addresses, never, resolve));
await Promise.all([proved, line.receive()]);
process.send('proved');
