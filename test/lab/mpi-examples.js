import { join } from 'node:path';

/** The script and arguments of a short run of an MPI example, which writes only in `folder`. */
export function exampleCommand(name, folder) {
  const small = {
    cg: ['--size', '12'],
    heat: ['--size', '48', '--steps', '20', '--output', join(folder, 'heat.png')],
    sort: ['--keys', '200000'],
  };
  return [`dist/examples/mpi-${name}.js`, ...(small[name] ?? [])];
}
