/** A client that keeps its results until the heap guard stops it. It prints how that call ended. */
import { connect, serve } from 'udapl/rpc';

const maps = Array.from({ length: 8000 }, () => new Map());
const server = await serve({ maps: () => maps }, { adapter: 'soft' });
const client = await connect({ adapter: 'soft', port: server.port });
const kept = [];
try {
  for (;;) kept.push(await client.call('maps'));
} catch ({ code, cause }) {
  console.log(code, cause.code);
}
await client.close();
await server.close();
