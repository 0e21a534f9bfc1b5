/** The programs that groups need, where each is looked for, and how to install it. */
import { existsSync } from 'node:fs';
import { homedir } from 'node:os';
import { delimiter, join, resolve } from 'node:path';

/** The folder of the peers that Debian does not have. */
export const PREFIX = resolve(
  process.env.INIT_CWD ?? '',
  process.env.UDAPL_BENCH_PREFIX ?? join(homedir(), '.cache/udapl-bench'),
);

/** A peer in `PREFIX`. */
export interface Extra {
  readonly name: string;
  readonly path: string;
  readonly install: string;
}

const fromCondaForge = (name: string, path: string): Extra => ({
  name: `conda-forge's ${name}`,
  path: join(PREFIX, path),
  // Naming mpich selects the build of mpi4py that has MPICH's ABI.
  install: `micromamba create -y -p ${PREFIX} -c conda-forge ucx=1.22 mpi4py mpich`,
});

export const CONDA_UCX = fromCondaForge('UCX', 'bin/ucx_perftest');
export const CONDA_PYTHON = fromCondaForge('mpi4py', 'bin/python');

/** Not a development dependency, since it needs a compiler wherever it has no prebuilt addon. */
export const ZEROMQ: Extra = {
  name: 'zeromq.js',
  path: join(PREFIX, 'node_modules/zeromq'),
  install: `npm install --prefix ${PREFIX} zeromq@6`,
};

export const isPresent = ({ path }: Extra): boolean => existsSync(path);

function isInstalled(programOrPath: string): boolean {
  const folders = [...(process.env.PATH ?? '').split(delimiter), '/usr/sbin'];
  return folders.some((folder) => existsSync(resolve(folder, programOrPath)));
}

/** Returns the commands that install whichever of these Debian packages and extras are missing. */
export function installCommands(
  packages: Readonly<Record<string, string>>,
  extras: readonly Extra[],
): string[] {
  const missing = Object.keys(packages).filter((name) => !isInstalled(packages[name]));
  return [
    ...(missing.length > 0 ? [`apt-get install ${missing.join(' ')}`] : []),
    ...extras.filter((extra) => !isPresent(extra)).map(({ install }) => install),
  ];
}
