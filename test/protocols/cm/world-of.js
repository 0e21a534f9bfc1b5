import { World } from './suite/world.js';

/** Ids on loopback that close when the test ends. */
export function worldOf(t) {
  const world = new World({ host: '127.0.0.1' });
  t.teardown(() => world.close());
  return world;
}
