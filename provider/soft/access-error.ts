import { Access } from '../work.js';

/**
 * Which check a remote access failed: the rkey, its access flags or its range. Each is
 * `IBV_WC_REM_ACCESS_ERR` to the requester.
 */
export type AccessError = 'key' | 'rights' | 'bounds';

const CLAUSES = {
  key: 'with an invalid key',
  bounds: 'out of bounds',
  rights: 'that its key does not allow',
};

/**
 * Describes the failed access, such as "a write out of bounds". `access` is the `Access` bit that
 * it needed.
 */
export function describeAccessError(access: number, error: AccessError): string {
  if (access === Access.remoteAtomic) return `an atomic operation ${CLAUSES[error]}`;
  return `${access === Access.remoteRead ? 'a read' : 'a write'} ${CLAUSES[error]}`;
}
