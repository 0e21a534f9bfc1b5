/** What a post and its completion cost on a device that takes no time. */
import { mkdtemp, rm, symlink } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { pathOf, run } from '../programs.js';

/** The nanoseconds that one operation took in each of the interleaved rounds. */
export interface Rounds {
  readonly ours: number[];
  /** A koffi loop that fills in a work request, posts it, polls and reads the completion. */
  readonly bare: number[];
}

export interface NullDeviceResult {
  /** `postSend` and `drain`: one at a time, corked in batches of 32, and corked with `suppress`. */
  readonly single: Rounds;
  readonly corked: Rounds;
  readonly suppressed: Rounds;
  /** How many suppressed sends there are for each polled completion. */
  readonly sendsPerCompletion: number;
  /** Garbage collections during 10 million operations of each kind, after warm-up. */
  readonly collections: number;
}

/**
 * Calls `use` with an environment in which a process loads the null device in place of rdma-core.
 * It needs gcc, libibverbs-dev and librdmacm-dev, but no RDMA device.
 */
export async function withNullDevice<Result>(
  use: (env: NodeJS.ProcessEnv) => Promise<Result>,
): Promise<Result> {
  const folder = await mkdtemp(join(tmpdir(), 'udapl-null-device-'));
  try {
    const library = join(folder, 'libibverbs.so.1');
    const source = pathOf('../../bench/null-device/null-device.c');
    await run(['gcc', '-O2', '-shared', '-fPIC', '-Wl,-Bsymbolic', '-o', library, source]);
    await symlink(library, join(folder, 'librdmacm.so.1'));
    return await use({ ...process.env, LD_LIBRARY_PATH: folder });
  } finally {
    await rm(folder, { recursive: true });
  }
}

/** `cpu` pins the measuring process to a core. */
export async function measureNullDevice({ cpu }: { cpu?: number } = {}): Promise<NullDeviceResult> {
  const pinning = cpu === undefined ? [] : ['taskset', '-c', String(cpu)];
  const command = [...pinning, process.execPath, pathOf('null-device/measure.js')];
  return JSON.parse(await withNullDevice((env) => run(command, { env }))) as NullDeviceResult;
}
