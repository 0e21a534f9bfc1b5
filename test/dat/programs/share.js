import { openAdapter } from 'udapl';

const [cookie, index] = process.argv.slice(2);
const lmr = openAdapter('soft').createProtectionZone().allocateShared(cookie, 4096);
lmr.bytes[Number(index)] = Number(index) + 1;
console.log('written');
// Holds the pages until it is killed, or its parent goes.
process.stdin.resume();
