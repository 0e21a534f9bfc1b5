/** Runs the three MPI programs of peers/. Each takes names of figures, and prints `NAME µs`. */
import { mkdtemp, rm } from 'node:fs/promises';
import { availableParallelism, tmpdir } from 'node:os';
import { join } from 'node:path';
import type { Settings } from './comparison.js';
import type { MpiFigure } from './peers/mpi.js';
import { pathOf, run } from './programs.js';
import { CONDA_PYTHON } from './requirements.js';

export const MPICH_PACKAGES = { mpich: 'mpiexec.hydra', 'libmpich-dev': 'mpicc.mpich', gcc: 'gcc' };

export const OURS = [process.execPath, pathOf('peers/mpi.js')];

/** mpi4py is fastest without thread support, and on Debian's MPICH instead of its own. */
export const MPI4PY = [
  ...['env', 'LD_PRELOAD=libmpich.so.12', 'MPI4PY_RC_THREADS=0'],
  ...[CONDA_PYTHON.path, pathOf('../../bench/peers/mpi.py')],
];

/** Compiles the C program, and lends its command to `use`. */
export async function withMpich<T>(use: (program: string[]) => Promise<T>): Promise<T> {
  const folder = await mkdtemp(join(tmpdir(), 'udapl-mpi-'));
  try {
    const program = join(folder, 'mpi');
    await run(['mpicc.mpich', '-O2', '-o', program, pathOf('../../bench/peers/mpi.c')]);
    return await use([program]);
  } finally {
    await rm(folder, { recursive: true });
  }
}

/**
 * Returns the microseconds of each figure. One launcher starts all the programs, and pins each rank
 * to a core if there are enough.
 */
export async function launch(
  { cpus }: Settings,
  program: readonly string[],
  figures: readonly MpiFigure[],
  ranks = 2,
): Promise<number[]> {
  const launcher = ['mpiexec.hydra', '-iface', 'lo', '-hosts', '127.0.0.1', '-n', `${ranks}`];
  const hasCores = ranks <= availableParallelism();
  const binding = ranks === 2 ? `user:${cpus.join()}` : hasCores ? 'core' : 'none';
  const output = await run([...launcher, '-bind-to', binding, ...program, ...figures]);
  return figures.map((name) => Number(new RegExp(`^${name} (.*)`, 'm').exec(output)?.[1]));
}
