import { configure, createSocket } from 'udapl/rds';

const socket = createSocket();
const to = { address: '127.0.0.1', port: 4000 };
const message = await socket.receive();

// Every send names its destination, which may be a message.
await socket.send('reply', message);
// @ts-expect-error Expected 2-3 arguments
await socket.send('hello');
// @ts-expect-error Property 'address' is missing
await socket.send('hello', { port: 4000 });
// @ts-expect-error 'timeout' does not exist
socket.trySend('hello', to, { timeout: 100 });

// RDMA needs a cookie, which has 64 bits and which a message may lack.
// @ts-expect-error Property 'cookie' is missing
await socket.read(new Uint8Array(8), to, { offset: 0 });
// @ts-expect-error Type 'number' is not assignable to type 'bigint'
await socket.write(new Uint8Array(8), to, { cookie: 1 });
// @ts-expect-error Type 'undefined' is not assignable to type 'bigint'
await socket.write(new Uint8Array(8), message, { cookie: message.cookie });

// @ts-expect-error 'address' does not exist
createSocket({ adapterOptions: { address: '127.0.0.1' } });
// @ts-expect-error 'sendRingSize' does not exist
configure({ sendRingSize: 64 });
// @ts-expect-error Property 'status' does not exist
socket.notifications$.subscribe((notification) => notification.status);
