import { compare, type Group } from '../comparison.js';
import { pathOf, run } from '../programs.js';

/** A run is short, and so noisy, but cheap to repeat. */
const RUNS_PER_PAIR = 4;

const timeOf = (specifier: string) => async (): Promise<number> =>
  Number(await run([process.execPath, pathOf('peers/import.js'), specifier]));

export const importTime: Group = {
  name: 'import',
  title: 'importing an entry point, RxJS included, against importing RxJS alone',
  needs: {},
  run: ({ pairs }) =>
    compare(pairs * RUNS_PER_PAIR, { name: 'rxjs', unit: 'ms', measure: timeOf('rxjs') }, [
      { figure: 'udapl/channel', target: { atMost: 1.75 }, measure: timeOf('udapl/channel') },
      ...['udapl', 'udapl/mpi'].map((figure) => ({ figure, measure: timeOf(figure) })),
    ]),
};
