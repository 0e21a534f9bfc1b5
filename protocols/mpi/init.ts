/** Joins this process to its job. */
import { type AdapterOptions, openAdapter } from '../../dat/index.js';
import { checkOptions, handled, invalidState } from '../../dat/support.js';
import { World } from './communicator.js';
import { Job } from './job.js';
import { takeLaunch } from './pmi/launch.js';

export interface InitOptions extends AdapterOptions {
  /** A name for `openAdapter`, which takes the other options too. */
  readonly adapter?: string;
}

const KNOWN = ['adapter', 'progress', 'address', 'devicePort', 'links', 'iwarp'] as const;

let started: Promise<World> | undefined;

/**
 * Resolves, once every rank has called it, with the communicator of the whole job. With no
 * launcher the process is rank 0 of 1. A later call, with no options, gives the same world.
 */
export async function init(options: InitOptions = {}): Promise<World> {
  checkOptions('init', options, KNOWN);
  if (started === undefined) return (started = start(options));
  if (Object.keys(options).length === 0) return started;
  throw invalidState('init() has been called already, so it takes no options now');
}

function start({ adapter: name, ...options }: InitOptions): Promise<World> {
  const adapter = openAdapter(name, options);
  adapter.unreferenced = true;
  let job;
  try {
    job = new Job(adapter, takeLaunch(process.env));
  } catch (error) {
    adapter.close();
    throw error;
  }
  watchProcess(job);
  return World.join(job);
}

/** A program that runs out of work has finalized; any other end fails the job. */
function watchProcess(job: Job): void {
  let thrown: { error: unknown } | undefined;
  process.on('uncaughtExceptionMonitor', (error) => {
    thrown = { error };
    // If this runs, a handler has dealt with the exception.
    setImmediate(() => (thrown = undefined)).unref();
  });
  process.once('beforeExit', (status) => {
    if (status === 0) void handled(job.finalize());
  });
  process.once('exit', (status) => job.exiting(status, thrown));
}
