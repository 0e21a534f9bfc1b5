import { DatError, InterfaceAdapter, type PortSpace, ProtectionZone } from '../../dat/index.js';
import {
  checkBoolean,
  checkChoice,
  invalidParameter,
  readOptions,
} from '../../support/arguments.js';
import type { AdapterChoice } from './devices.js';
import { FRAMED, PADDED, type PrivateDataFormat } from './private-data.js';

export interface IdOptions {
  /** `'tcp'`, the default, for connections; `'udp'` for datagrams and multicast. */
  readonly portSpace?: PortSpace;
  /**
   * The only adapter that the id may use: a name as for `openAdapter`, or one that is open. The
   * default is `UDAPL_ADAPTER`, and failing that the addresses choose.
   */
  readonly adapter?: string | InterfaceAdapter;
  /** The zone for its endpoint, which settles the adapter too. By default ids share one. */
  readonly zone?: ProtectionZone;
  /** Sends the length of private data along, so that it arrives unpadded. Both ends must set it. */
  readonly framePrivateData?: boolean;
}

/** What an id was made with. A listener hands it down to its requests. */
export interface Settings {
  readonly portSpace: PortSpace;
  readonly adapter: AdapterChoice;
  readonly zone: ProtectionZone | undefined;
  readonly format: PrivateDataFormat;
}

export function checkIdOptions(given: IdOptions): Settings {
  const options = readOptions('an id', given, ['portSpace', 'adapter', 'zone', 'framePrivateData']);
  const { portSpace = 'tcp', zone, framePrivateData = false } = options;
  if (zone !== undefined && !(zone instanceof ProtectionZone)) {
    throw invalidParameter('zone', 'a protection zone', zone);
  }
  const { UDAPL_ADAPTER } = process.env;
  const { adapter = zone?.adapter ?? (UDAPL_ADAPTER === '' ? undefined : UDAPL_ADAPTER) } = options;
  const named = typeof adapter === 'string' && adapter !== '';
  if (adapter !== undefined && !named && !(adapter instanceof InterfaceAdapter)) {
    throw invalidParameter('adapter', 'a name or an interface adapter', adapter);
  }
  if (zone !== undefined && zone.adapter !== adapter) {
    throw new DatError('DAT_INVALID_PARAMETER', 'A zone settles the adapter; leave adapter out');
  }
  return {
    portSpace: checkChoice('portSpace', portSpace, ['tcp', 'udp']),
    adapter,
    zone,
    format: checkBoolean('framePrivateData', framePrivateData) ? FRAMED : PADDED,
  };
}
