import type { AdapterAttributes } from '../../dat/index.js';
import type { Side } from './side.js';

/**
 * The name of an adapter attribute that a case can require. The case is skipped if it is `false` or
 * 0.
 */
export type Capability = {
  [Name in keyof AdapterAttributes]-?: AdapterAttributes[Name] extends boolean | number
    ? Name
    : never;
}[keyof AdapterAttributes];

export type Script = (side: Side) => unknown;

/**
 * A test of one behaviour. Its client and server may run in different processes, so they share no
 * variable.
 */
export interface Case {
  readonly name: string;
  readonly needs?: readonly Capability[];
  readonly client: Script;
  readonly server?: Script;
  /** Whether the server script kills its own process, and so must run in a new one. */
  readonly serverDies?: boolean;
}

export const onBothSides = (script: Script): Pick<Case, 'client' | 'server'> => ({
  client: script,
  server: script,
});
