import { createId } from 'udapl/cm';

// The port space decides the kind of id, of its endpoint, and of its requests.
const connected = createId();
const datagram = createId({ portSpace: 'udp' });
await datagram.join('239.255.42.1');
// @ts-expect-error Property 'join' does not exist
await connected.join('239.255.42.1');
// @ts-expect-error Property 'disconnect' does not exist
await datagram.disconnect();
// @ts-expect-error Property 'write' does not exist
datagram.endpoint.write;
// @ts-expect-error Property 'readDepths' does not exist
datagram.requests$.subscribe((request) => request.readDepths);
// @ts-expect-error 'endpoint' does not exist
await connected.accept({ endpoint: datagram.endpoint });
// @ts-expect-error No overload matches
createId({ portSpace: 'ib' });

// An event's fields depend on its type.
connected.events$.subscribe((event) => event.type === 'established' && event.privateData);
// @ts-expect-error Property 'privateData' does not exist
connected.events$.subscribe((event) => event.privateData);

// @ts-expect-error possibly 'undefined'
connected.remote.port;
// @ts-expect-error read-only property
connected.state = 'connected';
