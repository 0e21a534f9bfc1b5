/** The options `adapter` and `adapterOptions`, which mean the same in every protocol. */
import { type AdapterOptions, DatError, InterfaceAdapter } from '../../dat/index.js';
import { checkObject, invalidParameter } from '../../support/arguments.js';

export const ADAPTER_OPTIONS = ['adapter', 'adapterOptions'] as const;

export interface AdapterChoice {
  /** A name for `openAdapter`, an adapter that the application has opened, or no preference. */
  readonly adapter: string | InterfaceAdapter | undefined;
  readonly adapterOptions: AdapterOptions;
}

/** Checks and copies both options. `adapter` defaults to `UDAPL_ADAPTER` in the environment. */
export function checkAdapterChoice(options: Partial<AdapterChoice>): AdapterChoice {
  const { UDAPL_ADAPTER } = process.env;
  const { adapter = UDAPL_ADAPTER === '' ? undefined : UDAPL_ADAPTER, adapterOptions } = options;
  if (adapter instanceof InterfaceAdapter) {
    if (adapterOptions === undefined) return { adapter, adapterOptions: {} };
    const message =
      'adapterOptions cannot change an adapter that is open; pass them to openAdapter';
    throw new DatError('DAT_INVALID_PARAMETER', message);
  }
  if (adapter !== undefined && (typeof adapter !== 'string' || adapter === '')) {
    throw invalidParameter('adapter', 'a name or an interface adapter', adapter);
  }
  if (adapterOptions === undefined) return { adapter, adapterOptions: {} };
  return { adapter, adapterOptions: { ...checkObject('openAdapter', adapterOptions) } };
}
