import { connect, serve, type Server } from 'udapl/rpc';
import { HOST, type Plan, type Small, SMALL_OBJECT, type System } from './system.js';

export const optionsOf = ({ link, port }: Plan): Parameters<typeof connect>[0] => ({
  adapter: 'soft',
  adapterOptions: { links: [link] },
  host: HOST,
  port,
});

let server: Server;

const service = {
  echo: (input: Small) => input,
  // eslint-disable-next-line @typescript-eslint/require-await -- A stream must be an async iterable.
  async *items(count: number) {
    for (let i = 0; i < count; i++) yield SMALL_OBJECT;
  },
  quit: () => void server.close(),
};

export const ours: System = {
  serve: async (plan) => (server = await serve(service, optionsOf(plan))),
  async connect(plan) {
    const client = await connect<typeof service>(optionsOf(plan));
    return {
      echo: (input) => client.call('echo', input),
      async stream(count, onItem) {
        for await (const item of client.stream('items', count)) onItem(item);
      },
      close: () => client.call('quit').then(() => client.close()),
    };
  },
};
