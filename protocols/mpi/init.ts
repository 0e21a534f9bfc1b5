/** Joins this process to its job. */
import { type AdapterOptions, openAdapter, type WaitOptions } from '../../dat/index.js';
import { checkWait, handled, WAIT_OPTIONS } from '../../runtime/pending.js';
import { nextTurn } from '../../runtime/timers.js';
import { invalidState, readOptions } from '../../support/arguments.js';
import { limit } from './arguments.js';
import { World } from './communicator.js';
import { Job } from './job.js';
import { takeLaunch } from './pmi/launch.js';

/** A timeout or an abort fails the job, which cannot go on without this rank. */
export interface InitOptions extends WaitOptions {
  /** An adapter's name. By default, the one that `openAdapter` chooses. */
  readonly adapter?: string;
  /** For `openAdapter`. */
  readonly adapterOptions?: AdapterOptions;
}

const KNOWN = ['adapter', 'adapterOptions', ...WAIT_OPTIONS] as const;

let started: Promise<World> | undefined;

/**
 * Resolves, once every rank has called it, with the communicator of the whole job. With no
 * launcher the process is rank 0 of 1. A later call, which names no adapter, gives the same world.
 */
export async function init(options: InitOptions = {}): Promise<World> {
  options = readOptions('init', options, KNOWN);
  checkWait('init', options);
  if (started === undefined) return (started = start(options));
  if ((options.adapter ?? options.adapterOptions) === undefined)
    return limit('init', started, options, undefined);
  throw alreadyStarted();
}

const alreadyStarted = (): Error =>
  invalidState('init() has been called already, so its adapter has been chosen');

function start(options: InitOptions): Promise<World> {
  const adapter = openAdapter(options.adapter, options.adapterOptions);
  adapter.unref();
  let job: Job;
  try {
    // A getter in adapterOptions may have called init(), or fired the signal.
    if (started !== undefined) throw alreadyStarted();
    checkWait('init', options);
    job = new Job(adapter, takeLaunch(process.env));
  } catch (error) {
    adapter.close();
    throw error;
  }
  watchProcess(job);
  const cancel = (error: Error): boolean => {
    job.fail(job.rank, `gave up waiting for the other ranks: ${error.message}`, error);
    return true;
  };
  return limit('init', World.join(job), options, undefined, { isSettled: false, cancel });
}

/** A program that runs out of work has finalized; any other end fails the job. */
function watchProcess(job: Job): void {
  let thrown: { error: unknown } | undefined;
  process.on('uncaughtExceptionMonitor', (error) => {
    thrown = { error };
    // If this runs, a handler has dealt with the exception.
    nextTurn(() => (thrown = undefined));
  });
  process.once('beforeExit', (status) => {
    if (status === 0) void handled(job.finalize());
  });
  process.once('exit', (status) => job.exiting(status, thrown));
}
