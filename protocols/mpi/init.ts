/** Joins this process to its job. */
import { isIP } from 'node:net';
import { inspect } from 'node:util';
import {
  type AdapterOptions,
  type InterfaceAdapter,
  openAdapter,
  type WaitOptions,
} from '../../dat/index.js';
import { checkWait, handled, WAIT_OPTIONS } from '../../runtime/pending.js';
import { nextImmediate } from '../../runtime/timers.js';
import { invalidParameter, invalidState, readOptions } from '../../support/arguments.js';
import { checkParameters } from '../../support/connection-options.js';
import { isLoopback } from '../../support/ip.js';
import { ADAPTER_OPTIONS, checkAdapterChoice } from '../common/adapter-choice.js';
import { World } from './communicator.js';
import { printError } from './errors.js';
import { Job, type Relocation } from './job.js';
import { takeLaunch } from './launch/environment.js';
import { ADDRESS_VARIABLE, namedAddress } from './launch/hosts.js';
import { limitWait } from './requests.js';

/** The options of `init`. A timeout or an abort fails the job, which needs every rank. */
export interface InitOptions extends WaitOptions {
  /**
   * A name for `openAdapter`, or an adapter that you have opened, which stays yours to close after
   * `finalize`. By default, the one that `openAdapter` chooses.
   */
  readonly adapter?: string | InterfaceAdapter;
  /** Options for `openAdapter`. They cannot be given with an open adapter. */
  readonly adapterOptions?: AdapterOptions;
  /**
   * The IP type of service, or traffic class, of this rank's connections, from 0 to 255. By default
   * `UDAPL_MPI_TYPE_OF_SERVICE`.
   */
  readonly typeOfService?: number;
}

const KNOWN = [...ADAPTER_OPTIONS, 'typeOfService', ...WAIT_OPTIONS] as const;

let started: Promise<World> | undefined;

/**
 * MPI_Init. Once every rank has called it, it resolves with the communicator of the whole job. With
 * no launcher the process is rank 0 of 1. A later call must name no adapter or type of service, and
 * returns the same world.
 */
export async function init(options: InitOptions = {}): Promise<World> {
  options = readOptions('init', options, KNOWN);
  checkWait('init', options);
  if (started === undefined) return (started = start(options));
  if ((options.adapter ?? options.adapterOptions ?? options.typeOfService) === undefined)
    return limitWait('init', started, options, undefined);
  throw alreadyStarted();
}

const alreadyStarted = (): Error =>
  invalidState(
    'init() has been called already, so its adapter and type of service have been chosen',
  );

function typeOfServiceOf({ typeOfService }: InitOptions): number | undefined {
  const text = process.env.UDAPL_MPI_TYPE_OF_SERVICE ?? '';
  if (typeOfService !== undefined || text === '') {
    return checkParameters({ typeOfService }).typeOfService;
  }
  if (/^(\d+|0x[\da-f]+)$/i.test(text) && Number(text) <= 255) return Number(text);
  throw invalidParameter('UDAPL_MPI_TYPE_OF_SERVICE', 'an integer from 0 to 255', text);
}

function start(options: InitOptions): Promise<World> {
  const typeOfService = typeOfServiceOf(options);
  const { adapter: chosen, adapterOptions } = checkAdapterChoice(options);
  const ownsAdapter = typeof chosen !== 'object';
  const adapter = ownsAdapter ? openAdapter(chosen, adapterOptions) : chosen;
  let job: Job, launch;
  try {
    // A getter in adapterOptions may have called init(), or fired the signal.
    if (started !== undefined) throw alreadyStarted();
    checkWait('init', options);
    adapter.checkOpen();
    launch = takeLaunch(process.env, options.timeout !== undefined);
    job = new Job(adapter, ownsAdapter, launch, typeOfService);
  } catch (error) {
    if (ownsAdapter) adapter.close();
    throw error;
  }
  watchProcess(job);
  if (launch !== undefined) writeOutputAtOnce();
  const hasAddress =
    !ownsAdapter || adapterOptions.address !== undefined || isIP(chosen ?? '') !== 0;
  const join = async (): Promise<World> => {
    await job.meet(hasAddress ? undefined : relocationOf(adapter, adapterOptions));
    return World.join(job);
  };
  const cancel = (error: Error): boolean => {
    job.giveUp(error);
    return true;
  };
  return limitWait('init', join(), options, undefined, { isSettled: false, cancel });
}

function relocationOf(adapter: InterfaceAdapter, options: AdapterOptions): Relocation | undefined {
  const { name, attributes } = adapter;
  if (attributes.transport !== 'software' || !isLoopback(attributes.address)) return undefined;
  return {
    address: () => {
      const text = process.env[ADDRESS_VARIABLE];
      return text ? namedAddress(text) : undefined;
    },
    open: (address) => openAdapter(name, { ...options, address }),
  };
}

/**
 * Makes writes to a pipe block, as they do to a file or a terminal. Launchers read a rank's output
 * through pipes, and whatever Node has queued for one is lost when the rank exits or is killed. The
 * flag is set again before each write, since a Node child that shares the pipe clears it.
 */
function writeOutputAtOnce(): void {
  for (const stream of [process.stdout, process.stderr]) {
    const pipe = stream as { _handle?: { setBlocking?(on: boolean): void } };
    pipe._handle?.setBlocking?.(true);
    const write = stream.write.bind(stream) as (...given: unknown[]) => boolean;
    stream.write = (...given: unknown[]) => {
      pipe._handle?.setBlocking?.(true);
      return write(...given);
    };
  }
}

/**
 * Prints an exception that will end the process. Node would print it only after the `exit` handlers,
 * where ours reports the failure, and by then the launcher may have killed this rank.
 */
function printIfFatal(error: unknown): void {
  const isCaught =
    process.listenerCount('uncaughtException') > 0 || process.hasUncaughtExceptionCaptureCallback();
  if (isCaught) return;
  printError(inspect(error, { customInspect: false, depth: 5 }));
  // Exiting from the last handler keeps Node from printing it again.
  process.once('exit', () => process.exit());
}

/** Finalizes when the process runs out of work, and fails the job if it ends in any other way. */
function watchProcess(job: Job): void {
  let thrown: { error: unknown } | undefined;
  process.on('uncaughtExceptionMonitor', (error) => {
    thrown = { error };
    if (job.isKilledOnFailure) printIfFatal(error);
    // If the process survives until the next turn, a handler has dealt with the exception.
    nextImmediate(() => (thrown = undefined));
  });
  process.once('beforeExit', (status) => {
    if (status === 0) void handled(job.finalize());
  });
  process.once('exit', (status) => job.exiting(status, thrown));
}
