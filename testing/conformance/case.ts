import type { AdapterAttributes } from '../../dat/index.js';
import type { Side } from './side.js';

/** An attribute that is `false` or 0 on an adapter that lacks something. */
export type Capability = {
  [Name in keyof AdapterAttributes]-?: AdapterAttributes[Name] extends boolean | number
    ? Name
    : never;
}[keyof AdapterAttributes];

export type Script = (side: Side) => unknown;

/** One behaviour. Its two sides may run in different processes, so they share no variable. */
export interface Case {
  readonly name: string;
  readonly needs?: readonly Capability[];
  readonly client: Script;
  readonly server?: Script;
  /** The server script kills its own process, so it runs in a new one. */
  readonly serverDies?: boolean;
}

export const onBothSides = (script: Script): Pick<Case, 'client' | 'server'> => ({
  client: script,
  server: script,
});
