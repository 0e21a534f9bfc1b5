/** A server that keeps every input for as long as its call is open. It prints its port. */
import { once } from 'node:events';
import { serve } from 'udapl/rpc';

const held = new Set();
const server = await serve(
  {
    async hold(input, { signal }) {
      held.add(input);
      await once(signal, 'abort');
      held.delete(input);
    },
    count: () => held.size,
  },
  { adapter: 'soft', concurrency: 4096 },
);
console.log(server.port);
await once(process.stdin.resume(), 'end');
await server.close();
