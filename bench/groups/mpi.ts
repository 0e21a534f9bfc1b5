import { compare, compareLists, type Group, type Row, type Settings } from '../comparison.js';
import { launch, MPI4PY, MPICH_PACKAGES, OURS, withMpich } from '../mpi-programs.js';
import type { MpiFigure } from '../peers/mpi.js';
import { pathOf, run } from '../programs.js';
import { CONDA_PYTHON } from '../requirements.js';

type Entry = readonly [name: MpiFigure, title: string, highestRatio?: number];

function compareWith(
  settings: Settings,
  name: string,
  program: readonly string[],
  entries: readonly Entry[],
  ranks = 2,
): Promise<Row[]> {
  const figures = entries.map(([figure]) => figure);
  return compareLists(
    settings.pairs,
    { name, unit: 'µs', measure: () => launch(settings, program, figures, ranks) },
    () => launch(settings, OURS, figures, ranks),
    entries.map(([, figure, atMost]) => ({
      figure,
      target: atMost === undefined ? undefined : { atMost },
    })),
  );
}

export const mpi: Group = {
  name: 'mpi',
  title: 'two ranks of udapl/mpi on this host, against C on MPICH',
  needs: MPICH_PACKAGES,
  run: (settings) =>
    withMpich((program) =>
      compareWith(settings, 'MPICH', program, [
        ['ping-pong-8', '8-byte ping-pong, round trip', 1.5],
        ['ping-pong-96', '96-byte ping-pong, round trip', 1.5],
        ['ping-pong-1000', '1,000-byte ping-pong, round trip', 2],
        ['barrier', 'barrier', 1.5],
        ['all-reduce-24', '24-byte allReduce of doubles', 2],
        ['ping-pong-large', '1 MiB ping-pong, round trip', 1.25],
        ['all-reduce-large', '1 MiB allReduce of doubles', 1.25],
      ]),
    ),
};

export const mpiRanks: Group = {
  name: 'mpi-ranks',
  title: 'four and eight ranks of udapl/mpi on this host, against C on MPICH',
  needs: MPICH_PACKAGES,
  run: (settings) =>
    withMpich(async (program) => {
      const rows = [];
      for (const ranks of [4, 8]) {
        const entries: Entry[] = [
          ['all-reduce-24', `24-byte allReduce, ${ranks} ranks`],
          ['all-reduce-large', `1 MiB allReduce, ${ranks} ranks`],
          ['all-to-all-8', `allToAll of 8 bytes each, ${ranks} ranks`],
          ['all-to-all-large', `allToAll of 64 KiB each, ${ranks} ranks`],
        ];
        rows.push(...(await compareWith(settings, 'MPICH', program, entries, ranks)));
      }
      return rows;
    }),
};

const START_RANKS = 64;
const START = pathOf('peers/mpi-start.js');

async function secondsOf(commands: string[][]): Promise<number> {
  const start = performance.now();
  await Promise.all(commands.map((command) => run(command)));
  return (performance.now() - start) / 1000;
}

export const mpiStart: Group = {
  name: 'mpi-start',
  title: `a job of ${START_RANKS} ranks, against as many processes that only import udapl/mpi`,
  needs: {},
  run({ pairs }) {
    const imports = Array.from({ length: START_RANKS }, () => [process.execPath, START]);
    const job = [process.execPath, pathOf('../cli/main.js'), 'run', '-n', `${START_RANKS}`];
    return compare(pairs, { name: 'import', unit: 's', measure: () => secondsOf(imports) }, [
      {
        figure: 'udapl run, init, one allToAll and finalize',
        target: { atMost: 2 },
        measure: () => secondsOf([[...job, START, 'job']]),
      },
    ]);
  },
};

export const mpi4py: Group = {
  name: 'mpi4py',
  title: 'two ranks of udapl/mpi on this host, against mpi4py on MPICH',
  needs: { mpich: 'mpiexec.hydra' },
  extras: [CONDA_PYTHON],
  run: (settings) =>
    compareWith(settings, 'mpi4py', MPI4PY, [
      ['ping-pong-8', '8-byte ping-pong, round trip', 1],
      ['ping-pong-object', 'A small object, round trip', 1],
    ]),
};
