/** A server for pool-kills.test.js. It loads, and then waits to be told its options. */
import { once } from 'node:events';
import { serve } from 'udapl/rpc';

process.on('disconnect', () => process.exit());
process.send({ isLoaded: true });
const [options] = await once(process, 'message');

const service = {
  pid: () => process.pid,
  async work({ index, isTrap }) {
    if (isTrap) {
      // The test answers, or kills this process while it holds the item.
      process.send({ trap: index });
      await once(process, 'message');
    }
    return { index, square: index * index, pid: process.pid };
  },
};
process.send({ port: (await serve(service, options)).port });
