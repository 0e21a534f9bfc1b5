/** A rank that makes two windows of 128 MiB, and uses each. */
import { init } from 'udapl/mpi';

const world = await init();
for (const value of [1, 2]) {
  const window = await world.createWindow(Int32Array, 2 ** 25);
  await window.put(value, { to: 0 });
  console.log(String(window.data[0]));
  await window.close();
}
