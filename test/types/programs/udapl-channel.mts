import { connect, connect$, listen } from 'udapl/channel';

const channel = await connect({ port: 7471 });

// @ts-expect-error Property 'port' is missing
await connect({ host: 'localhost' });
// @ts-expect-error 'signal' does not exist
connect$({ port: 7471, signal: AbortSignal.abort() });
// @ts-expect-error Property 'channels$' does not exist on type 'Promise
listen().channels$;

// A message is bytes, or a string.
// @ts-expect-error parameter of type 'string | Payload'
await channel.send(1);
// @ts-expect-error parameter of type 'string | Payload'
channel.trySend(new ArrayBuffer(8));

// A handler gets an array if, and only if, it asks for batches.
channel.consume((messages) => messages.length, { batch: 8 });
// @ts-expect-error Property 'data' does not exist on type 'Message[]'
channel.consume((message) => message.data, { batch: 8 });
// @ts-expect-error Property 'length' does not exist on type 'Message'
channel.consume((messages) => messages.length);

// One buffer can take one message, but not a stream of them.
await channel.receive({ into: new Uint8Array(8) });
// @ts-expect-error is not assignable to type 'Placer'
channel.consume(() => {}, { into: new Uint8Array(8) });

// @ts-expect-error read-only property
channel.bufferedAmount = 0;
