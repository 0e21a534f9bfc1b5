/** Two ranks on adapters of their own, which end without calling finalize. */
import assert from 'node:assert/strict';
import { openAdapter } from 'udapl';
import { DatError, init } from 'udapl/mpi';

const closed = openAdapter();
closed.close();
await assert.rejects(init({ adapter: closed }), { code: 'DAT_INVALID_HANDLE' });

const adapter = openAdapter();
await assert.rejects(init({ adapter, adapterOptions: {} }), DatError);
const world = await init({ adapter });
const window = await world.createWindow(Int32Array, 1);
await window.put(world.rank + 1, { to: 1 - world.rank });
await window.close();
assert.equal(await world.allReduce(1, 'sum'), 2);

// The adapter is still referenced, so its service point keeps the process alive for the timer.
const point = adapter.listen();
setTimeout(() => point.close(), 50).unref();

process.on('exit', () => {
  const wasKeptAlive = !point.isOpen;
  const wasLeftOpen = adapter.isOpen;
  adapter.close({ graceful: true });
  console.log(JSON.stringify({ wasKeptAlive, wasLeftOpen }));
});
