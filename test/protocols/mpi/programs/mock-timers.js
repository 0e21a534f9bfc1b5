/** Two ranks start and work while node:test fakes every timer, and go on once it has stopped. */
import assert from 'node:assert/strict';
import { mock } from 'node:test';

mock.timers.enable();
const { init } = await import('udapl/mpi');
const world = await init();
const other = 1 - world.rank;

async function work() {
  const long = new Float64Array(100_000).fill(world.rank);
  const { data } = await world.sendReceive(long, { to: other, from: other });
  assert(data.every((value) => value === other));
  await assert.rejects(world.receive({ timeout: 1 }), { code: 'DAT_TIMEOUT_EXPIRED' });
  const window = await world.createWindow(BigInt64Array, 1);
  await window.fetchAdd(1, { at: other });
  await window.fence();
  assert.equal(await world.allReduce(window.data[0], 'sum'), 2n);
  await window.close();
}

await work();
mock.timers.reset();
await work();

// Only a timer of the library's ends a wait for any rank once the others have finalized.
mock.timers.enable();
if (world.rank === 0) {
  await assert.rejects(world.receive(), { code: 'DAT_CONNECTION_EVENT_DISCONNECTED' });
  console.log('done');
}
await world.finalize();
