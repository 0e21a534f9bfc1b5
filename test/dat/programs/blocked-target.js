/** Offers sixteen sevens over TCP, and then serves no read until a byte comes on its input. */
import { readSync, writeSync } from 'node:fs';
import { openAdapter } from 'udapl';

const pz = openAdapter('soft', { links: ['tcp'] }).createProtectionZone();
const ep = pz.createEndpoint();
const offered = pz.register(new Uint8Array(16).fill(7), { access: ['remote-read'] });
await ep.connect({ port: Number(process.argv[2]) });
await ep.send(pz.register(offered.remote().encode()));
writeSync(1, 'blocked\n');
readSync(0, Buffer.alloc(1));
await ep.closed;
