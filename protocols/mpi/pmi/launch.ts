/**
 * Reads the environment variables in which a launcher passes the rank, the size and the PMI socket.
 */
import { fstatSync } from 'node:fs';
import { Socket } from 'node:net';
import { isMainThread } from 'node:worker_threads';
import type { DatError } from '../../../dat/index.js';
import { invalidState } from '../../../support/arguments.js';
import { integerOf } from './lines.js';

export interface Launch {
  readonly socket: Socket;
  readonly rank: number;
  readonly size: number;
}

const LAUNCHERS = '`udapl run`, `mpiexec.hydra` or `srun --mpi=pmi2`';

const badLaunch = (problem: string): DatError =>
  invalidState(`${problem}; start the job with ${LAUNCHERS}`);

/**
 * Opens the launcher's socket, and deletes `PMI_FD` from `env`. Returns `undefined` if there is no
 * launcher. Throws under a launcher without PMI-1, where every process would otherwise run as rank
 * 0 of 1.
 */
export function takeLaunch(env: NodeJS.ProcessEnv): Launch | undefined {
  if (env.PMI_FD === undefined) {
    const sign =
      ['PMI_PORT', 'PMIX_RANK'].find((name) => env[name] !== undefined) ??
      ['OMPI_COMM_WORLD_SIZE', 'SLURM_STEP_NUM_TASKS'].find((name) => Number(env[name]) > 1);
    if (sign === undefined) return undefined;
    throw badLaunch(`${sign} is set but PMI_FD is not, so this launcher cannot be used`);
  }
  if (!isMainThread) throw invalidState('A rank is a process: call init() on its main thread');
  const [descriptor = -1, rank = -1, size = 0] = [env.PMI_FD, env.PMI_RANK, env.PMI_SIZE].map(
    integerOf,
  );
  if (rank < 0 || rank >= size) throw badLaunch('PMI_RANK is not one of PMI_SIZE ranks');
  if (!isSocket(descriptor)) {
    throw badLaunch('PMI_FD is not an open socket: a wrapper, such as npm or npx, has closed it');
  }
  // A child process must not inherit the variable: there the number would be some other descriptor.
  delete env.PMI_FD;
  return { socket: new Socket({ fd: descriptor }), rank, size };
}

function isSocket(descriptor: number): boolean {
  try {
    return fstatSync(descriptor).isSocket();
  } catch {
    return false;
  }
}
