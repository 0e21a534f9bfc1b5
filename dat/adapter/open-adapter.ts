import { checkPlatform } from '../../ffi/native.js';
import type { AdapterInfo } from '../../provider/attributes.js';
import { openDevice } from '../../provider/choose-adapter.js';
import type { DeviceOptions } from '../../provider/contract.js';
import { surveyAdapters } from '../../provider/registry.js';
import type { ProgressMode } from '../../runtime/engine.js';
import {
  checkChoice,
  checkChoices,
  invalidParameter,
  readOptions,
} from '../../support/arguments.js';
import { InterfaceAdapter } from './interface-adapter.js';

export interface AdapterOptions extends DeviceOptions {
  /**
   * How the thread waits for work; `'adaptive'` by default. If a thread's open adapters have
   * different modes, `'busy'` overrides `'adaptive'`, which overrides `'interrupt'`.
   */
  readonly progress?: ProgressMode;
}

const LINKS = ['shm', 'tcp'] as const;
const MANAGERS = ['rdma-cm', 'socket'] as const;

/**
 * Returns the adapters of this machine, usable or not: the RDMA devices, then `soft`. It throws
 * only where the package cannot run at all, as on macOS. `dat_registry_list_providers`, `ibv_get_device_list`.
 */
export function listAdapters(): AdapterInfo[] {
  checkPlatform();
  return surveyAdapters().adapters;
}

/**
 * Opens an adapter: `dat_ia_open`, `ibv_open_device`. `name` is its name, one of its IP addresses,
 * or a name in dat.conf, and there is no fallback if that adapter cannot be opened. The default is
 * `UDAPL_ADAPTER`, else the usable RDMA device with a routable address and the highest rate, else `soft`.
 */
export function openAdapter(name?: string, options: AdapterOptions = {}): InterfaceAdapter {
  if (name !== undefined && (typeof name !== 'string' || name === '')) {
    throw invalidParameter('The name of an adapter', 'a string, or undefined', name);
  }
  options = readOptions('openAdapter', options, [
    'progress',
    'address',
    'devicePort',
    'connectionManager',
    'links',
    'iwarp',
  ]);
  const { progress = 'adaptive', ...rest } = options;
  checkChoice('progress', progress, ['adaptive', 'interrupt', 'busy']);
  const { UDAPL_ADAPTER, UDAPL_CM, UDAPL_LINKS } = process.env;
  let { connectionManager } = options;
  if (connectionManager !== undefined)
    checkChoice('connectionManager', connectionManager, MANAGERS);
  else if (UDAPL_CM) connectionManager = checkChoice('UDAPL_CM', UDAPL_CM, MANAGERS);
  let links = options.links && checkChoices('links', options.links, LINKS);
  if (links === undefined && UDAPL_LINKS) {
    const names = UDAPL_LINKS.split(',').map((link) => link.trim());
    links = checkChoices('UDAPL_LINKS', names, LINKS);
  }
  checkPlatform();
  const wanted = name ?? (UDAPL_ADAPTER === '' ? undefined : UDAPL_ADAPTER);
  const settings = { ...rest, links, ...(connectionManager && { connectionManager }) };
  return new InterfaceAdapter((events) => openDevice(wanted, settings, events), progress);
}
