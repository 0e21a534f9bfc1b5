/** The ways in which a window can be reached, for tests that run on each. */
import { onEach } from './jobs.js';

const WITHOUT_ATOMICS = { links: ['tcp'], iwarp: { extensions: false } };

/** By name, the options of the job and those of `createWindow`. */
export const KINDS = {
  'shared memory': { job: { links: ['shm'] }, window: {} },
  'TCP with atomics': { job: { links: ['tcp'] }, window: {} },
  'TCP without atomics': { job: WITHOUT_ATOMICS, window: {} },
  'a mapped window': { job: WITHOUT_ATOMICS, window: { shared: true } },
};

export const windowsOf = (worlds, Type, length, options) =>
  onEach(worlds, (world) => world.createWindow(Type, length, options));
