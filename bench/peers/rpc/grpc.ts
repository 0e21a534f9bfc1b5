/** @grpc/grpc-js over TCP, without TLS, and with its channelz statistics and its retries turned off. */
import { once } from 'node:events';
import { createRequire } from 'node:module';
import type { Readable, Writable } from 'node:stream';
import { GRPC } from '../../requirements.js';
import { fromBytes, HOST, type Small, SMALL_OBJECT, type System, toBytes } from './system.js';

type Callback<T> = (error: Error | null, result: T) => void;

interface Stub {
  echo(input: Small, callback: Callback<Small>): void;
  items(count: number): Readable;
  quit(input: true, callback: Callback<true>): void;
  close(): void;
}

interface Grpc {
  Server: new (options: object) => {
    addService(definition: object, handlers: object): void;
    bindAsync(address: string, credentials: unknown, callback: Callback<number>): void;
    tryShutdown(callback: () => void): void;
  };
  ServerCredentials: { createInsecure(): unknown };
  credentials: { createInsecure(): unknown };
  makeGenericClientConstructor(
    definition: object,
    name: string,
  ): new (address: string, credentials: unknown, options: object) => Stub;
}

const library = createRequire(import.meta.url)(GRPC.path) as Grpc;
const OPTIONS = {
  'grpc.enable_channelz': 0,
  'grpc.enable_retries': 0,
  'grpc.enable_http_proxy': 0,
};

const method = (name: string, responseStream = false): object => ({
  path: `/Bench/${name}`,
  requestStream: false,
  responseStream,
  requestSerialize: toBytes,
  requestDeserialize: fromBytes,
  responseSerialize: toBytes,
  responseDeserialize: fromBytes,
});
const DEFINITION = { echo: method('echo'), items: method('items', true), quit: method('quit') };

const promised = <T>(start: (callback: Callback<T>) => void): Promise<T> =>
  new Promise((resolve, reject) =>
    start((error, result) => (error ? reject(error) : resolve(result))),
  );

export const grpc: System = {
  serve({ port }) {
    const server = new library.Server(OPTIONS);
    server.addService(DEFINITION, {
      echo: ({ request }: { request: Small }, answer: Callback<Small>) => answer(null, request),
      async items(call: Writable & { request: number }) {
        for (let i = 0; i < call.request; i++)
          if (!call.write(SMALL_OBJECT)) await once(call, 'drain');
        call.end();
      },
      quit(_: unknown, answer: Callback<true>) {
        answer(null, true);
        server.tryShutdown(() => undefined);
      },
    });
    const credentials = library.ServerCredentials.createInsecure();
    return promised<number>((callback) =>
      server.bindAsync(`${HOST}:${port}`, credentials, callback),
    );
  },
  connect({ port }) {
    const Client = library.makeGenericClientConstructor(DEFINITION, 'Bench');
    const stub = new Client(`${HOST}:${port}`, library.credentials.createInsecure(), OPTIONS);
    return Promise.resolve({
      echo: (input) => promised((callback) => stub.echo(input, callback)),
      stream: (count, onItem) => once(stub.items(count).on('data', onItem), 'end'),
      close: () => promised<true>((callback) => stub.quit(true, callback)).then(() => stub.close()),
    });
  },
};
