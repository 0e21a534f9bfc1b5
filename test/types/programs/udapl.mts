import { type DatError, openAdapter, type RemoteSegment } from 'udapl';

const ia = openAdapter('soft');
const pz = ia.createProtectionZone();
const ep = pz.createEndpoint();
const lmr = pz.allocate(64);
declare const remote: RemoteSegment;
declare const error: DatError;

// Only registered memory can be posted, and local and remote memory do not mix.
// @ts-expect-error parameter of type 'LocalMemory'
ep.postSend(new Uint8Array(8));
// @ts-expect-error parameter of type 'LocalMemory'
ep.postRead(remote, lmr);
// @ts-expect-error parameter of type 'RemoteSegment'
ep.postWrite(lmr, lmr.segment());
// @ts-expect-error parameter of type 'RemoteSegment'
ep.postWrite(lmr, { address: 0n, length: 64, key: 1 });

// A post has no promise to time out, and a promise needs its completion.
// @ts-expect-error 'timeout' does not exist
ep.postSend(lmr, { timeout: 100 });
// @ts-expect-error 'suppress' does not exist
await ep.send(lmr, { suppress: true });
// @ts-expect-error 'immediate' does not exist
await ep.read(lmr, remote, { immediate: 1 });

// @ts-expect-error Type '"remote-execute"' is not assignable
pz.allocate(64, { access: ['remote-execute'] });
// @ts-expect-error Type '"udp"' is not assignable
openAdapter('soft', { links: ['udp'] });
// @ts-expect-error Property 'port' is missing
await ep.connect({ host: 'localhost' });
// @ts-expect-error Expected 2-3 arguments
await pz.createDatagramEndpoint().send(lmr);

// @ts-expect-error read-only property
ep.state = 'connected';
// @ts-expect-error read-only property
lmr.length = 128;
// @ts-expect-error Type 'bigint' is not assignable to type 'number'
const previous: number = (await ep.fetchAdd(lmr, remote, 1)).value;
// @ts-expect-error have no overlap
if (error.code === 'DAT_TIMEOUT') ep.close();

// A dispatcher's events have the types of its streams.
(await ia.createEventDispatcher({ streams: ['dto'] }).wait()).status;
// @ts-expect-error Property 'status' does not exist
(await ia.createEventDispatcher({ streams: ['connection'] }).wait()).status;
// @ts-expect-error possibly 'undefined'
ia.createEventDispatcher({ streams: ['dto'] }).dequeue().status;
