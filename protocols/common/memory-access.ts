/** The option `access`, of memory that is opened to a peer. */
import { checkChoices, invalidParameter, readOptions } from '../../support/arguments.js';

/** What a peer may do to exposed memory. */
export type MemoryAccess = 'read' | 'write';

export interface ExposeOptions {
  /** What the peer may do; `['read']` by default. */
  readonly access?: readonly MemoryAccess[];
}

export function checkAccess(options: ExposeOptions): readonly MemoryAccess[] {
  const { access = ['read'] } = readOptions('expose', options, ['access']);
  if (checkChoices('access', access, ['read', 'write']).length > 0) return access;
  throw invalidParameter('access', "'read', 'write' or both", access);
}
