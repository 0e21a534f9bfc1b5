/** birpc on a Unix socket, at its fastest: with no timer for each call, and corked for each tick. */
import { once } from 'node:events';
import { connect, createServer, type Socket } from 'node:net';
import { pathToFileURL } from 'node:url';
import { encode } from '../../../protocols/common/codec/index.js';
import { BIRPC } from '../../requirements.js';
import { parser, PREFIX } from '../length-prefix.js';
import { fromBytes, type Plan, type Small, type System } from './system.js';

interface Functions {
  echo(input: Small): Small | Promise<Small>;
}

const { createBirpc } = (await import(pathToFileURL(BIRPC.path).href)) as {
  createBirpc: (functions: Functions, options: object) => Functions;
};

const pathOf = ({ port }: Plan): string => `\0udapl-bench-${port}`;

function attach(socket: Socket): Functions {
  const uncork = (): void => socket.uncork();
  const options = {
    timeout: -1,
    serialize: encode,
    deserialize: fromBytes,
    post(bytes: Uint8Array) {
      const message = Buffer.allocUnsafe(PREFIX + bytes.length);
      message.writeUInt32LE(bytes.length);
      message.set(bytes, PREFIX);
      if (socket.writableCorked === 0) {
        socket.cork();
        process.nextTick(uncork);
      }
      socket.write(message);
    },
    on(onMessage: (message: Uint8Array) => void) {
      const parse = parser((length) => Buffer.allocUnsafe(length), onMessage);
      socket.on('data', (chunk: Buffer) => parse(chunk, chunk.length));
    },
  };
  return createBirpc({ echo: (input) => input }, options);
}

export const birpc: System = {
  serve(plan) {
    const server = createServer((socket) => {
      attach(socket);
      server.close();
    });
    return once(server.listen(pathOf(plan)), 'listening');
  },
  async connect(plan) {
    const socket = connect(pathOf(plan));
    await once(socket, 'connect');
    const remote = attach(socket);
    return {
      echo: (input) => remote.echo(input) as Promise<Small>,
      close: () => once(socket.end(), 'close'),
    };
  },
};
