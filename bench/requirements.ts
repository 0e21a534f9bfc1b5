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

/** They are not development dependencies: zeromq.js needs a compiler wherever it has no prebuilt addon. */
const fromNpm = (name: string, folder: string): Extra => ({
  name,
  path: join(PREFIX, 'node_modules', folder),
  install: `npm install --prefix ${PREFIX} zeromq@6 birpc@4 @grpc/grpc-js@1`,
});

export const ZEROMQ = fromNpm('zeromq.js', 'zeromq');
export const BIRPC = fromNpm('birpc', 'birpc/dist/index.mjs');
export const GRPC = fromNpm('grpc-js', '@grpc/grpc-js');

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
    ...new Set(extras.filter((extra) => !isPresent(extra)).map(({ install }) => install)),
  ];
}
