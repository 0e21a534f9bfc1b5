import { mkdtemp, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { type Group, type Row, rowOf, type Settings } from '../comparison.js';
import { pathOf, run } from '../programs.js';

/** For each figure: the name that both programs print, its title, and the highest ratio allowed. */
const FIGURES = [
  ['small-ping-pong', '8-byte ping-pong, round trip', 2],
  ['barrier', 'barrier', 2],
  ['large-ping-pong', '1 MiB ping-pong, round trip', 1.25],
  ['all-reduce', '1 MiB allReduce of doubles', 1.25],
] as const;

/** Both programs are started, and pinned, by the same launcher. */
function launch({ cpus }: Settings, ...command: string[]): Promise<string> {
  return run(['mpiexec.hydra', '-n', '2', '-bind-to', `user:${cpus.join()}`, ...command]);
}

async function compareWith(settings: Settings, peer: string): Promise<Row[]> {
  const theirs: string[] = [];
  const ours: string[] = [];
  for (let pair = 0; pair < settings.pairs; pair++) {
    theirs.push(await launch(settings, peer));
    ours.push(await launch(settings, process.execPath, pathOf('peers/mpi.js')));
  }
  return FIGURES.map(([name, figure, atMost]) => {
    const read = (output: string): number =>
      Number(new RegExp(`^${name} (.*)`, 'm').exec(output)?.[1]);
    const mpich = { name: 'MPICH', unit: 'µs' };
    return rowOf({ figure, target: { atMost } }, ours.map(read), mpich, theirs.map(read));
  });
}

export const mpi: Group = {
  name: 'mpi',
  title: 'two ranks of udapl/mpi on this host, against C on MPICH',
  needs: { mpich: 'mpiexec.hydra', 'libmpich-dev': 'mpicc.mpich', gcc: 'gcc' },
  async run(settings) {
    const folder = await mkdtemp(join(tmpdir(), 'udapl-mpi-'));
    try {
      const peer = join(folder, 'mpi');
      await run(['mpicc.mpich', '-O2', '-o', peer, pathOf('../../bench/peers/mpi.c')]);
      return await compareWith(settings, peer);
    } finally {
      await rm(folder, { recursive: true });
    }
  },
};
