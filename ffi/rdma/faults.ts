/** Diagnoses why an RDMA device cannot be opened, for the verbs provider and for `udapl/mad`. */
import { closeSync, existsSync, openSync } from 'node:fs';
import { DatError } from '../../support/errors.js';

/** One reason why RDMA cannot be used. `udapl doctor` reports the kind. */
export interface Fault {
  readonly kind:
    'library' | 'kernel-device' | 'driver' | 'permission' | 'port' | 'address' | 'open';
  readonly problem: string;
  readonly remedy?: string;
  readonly cause?: unknown;
}

export function describeFault({ problem, remedy }: Fault): string {
  return remedy === undefined ? problem : `${problem}; ${remedy}`;
}

export function cannotOpen(name: string, problem: string, cause?: unknown): DatError {
  return new DatError('DAT_PROVIDER_NOT_FOUND', `Could not open ${name}: ${problem}`, { cause });
}

/**
 * Returns a fault if a node in /dev/infiniband is missing or forbidden. rdma-core's errno cannot
 * tell the two apart: after EACCES it tries a second path, and reports that path's ENOENT.
 */
export function deviceNodeFault(
  node: string,
  permissionRemedy = "grant read and write access, as rdma-core's udev rules do",
): Fault | undefined {
  if (!existsSync(node)) {
    const remedy = 'in a container, pass /dev/infiniband in';
    return { kind: 'kernel-device', problem: `${node} is missing`, remedy };
  }
  try {
    // `access` would check the real user id, but after `seteuid` the effective one decides.
    closeSync(openSync(node, 'r+'));
    return undefined;
  } catch (error) {
    const { code } = error as NodeJS.ErrnoException;
    if (code !== 'EACCES' && code !== 'EPERM') return undefined;
    const problem = `this user may not open ${node}`;
    return { kind: 'permission', problem, remedy: permissionRemedy };
  }
}
