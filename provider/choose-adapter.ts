/**
 * Opens the device that a name stands for. The name is tried as an adapter's, then as an IP
 * address, then as a dat.conf entry. With no name it is the first usable RDMA device, or else
 * `soft`.
 */
import { isIP } from 'node:net';
import { hostname } from 'node:os';
import { DatError, toDatError } from '../support/errors.js';
import { findAddress } from '../support/ip.js';
import type { AdapterInfo } from './attributes.js';
import type { Device, DeviceEvents, DeviceOptions } from './contract.js';
import { readRegistry, type RegistryEntry } from './dat-conf.js';
import { deviceOpened, getProvider, type Survey, surveyAdapters } from './registry.js';

const SOFT = 'soft';

interface Candidate {
  readonly adapter: AdapterInfo;
  /** The address or port that the name selects. The user's own options override these. */
  readonly implied?: Pick<DeviceOptions, 'address' | 'devicePort'>;
}

type Open = (candidate: Candidate) => Device;

export function openDevice(
  name: string | undefined,
  options: DeviceOptions,
  events: DeviceEvents,
): Device {
  const open: Open = ({ adapter, implied }) => {
    const provider = getProvider(adapter.provider);
    const address = options.address ?? implied?.address;
    const devicePort = options.devicePort ?? implied?.devicePort;
    try {
      const device = provider.open(adapter.name, { ...options, address, devicePort }, events);
      deviceOpened(device, provider);
      return device;
    } catch (error) {
      throw toDatError(`open ${adapter.name}`, error);
    }
  };
  // Asking for the software device must not load rdma-core.
  const survey = surveyAdapters(name === SOFT ? SOFT : undefined);
  return name === undefined ? openDefault(survey, open) : openNamed(name, survey, open);
}

const isHardware = (adapter: AdapterInfo): boolean => adapter.transport !== 'software';

let warned = false;

function openDefault({ adapters }: Survey, open: Open): Device {
  const skipped = [];
  for (const adapter of adapters.filter(isHardware)) {
    try {
      if (adapter.problem === undefined) return open({ adapter });
      skipped.push(`${adapter.name}: ${adapter.problem}`);
    } catch (error) {
      skipped.push(`${adapter.name}: ${(error as Error).message}`);
    }
  }
  if (skipped.length > 0 && !warned) {
    warned = true;
    process.emitWarning('No RDMA device can be used, so udapl is using its software device', {
      code: 'UDAPL_SOFT_FALLBACK',
      detail: skipped.join('\n'),
    });
  }
  return openNamed(SOFT, { adapters, problems: [] }, open);
}

function openNamed(name: string, { adapters, problems }: Survey, open: Open): Device {
  const named = adapters.find((adapter) => adapter.name === name);
  if (named !== undefined) return open({ adapter: named });
  const owner = isIP(name) === 0 ? undefined : findPort(adapters, name);
  if (owner !== undefined) return open(owner);

  const registry = readRegistry();
  const skipped = [];
  for (const entry of registry.entries.filter((each) => each.name === name)) {
    const where = `${registry.path} line ${entry.line}`;
    const candidate = resolveEntry(adapters.filter(isHardware), entry);
    try {
      if (candidate !== undefined) return open(candidate);
      skipped.push(`${where}: no RDMA device goes by ${JSON.stringify(entry.target)}`);
    } catch (error) {
      skipped.push(`${where}: ${(error as Error).message}`);
    }
  }
  if (skipped.length === 0) skipped.push(`${registry.path}: it has no entry of that name`);
  const others = adapters.map((adapter) => `${adapter.name}: ${whyNot(adapter)}`);
  const lines = [...others, ...problems, ...skipped, ...registry.problems];
  throw new DatError(
    'DAT_PROVIDER_NOT_FOUND',
    [`No adapter answers to ${JSON.stringify(name)}. Tried:`, ...lines].join('\n  '),
  );
}

function whyNot({ ports, problem }: AdapterInfo): string {
  const addresses = ports.flatMap((port) => port.addresses).join(', ');
  const identity = `it has another name${addresses === '' ? '' : `, and the addresses ${addresses}`}`;
  return problem === undefined ? identity : `${identity}; besides, ${problem}`;
}

/** Finds the port that has this IP address or network interface. */
function findPort(adapters: AdapterInfo[], wanted: string): Candidate | undefined {
  for (const adapter of adapters) {
    for (const port of adapter.ports) {
      const address = isIP(wanted) === 0 ? undefined : findAddress(port.addresses, wanted);
      if (address === undefined && port.interface !== wanted) continue;
      return { adapter, implied: { address, devicePort: port.number } };
    }
  }
  return undefined;
}

function resolveEntry(adapters: AdapterInfo[], entry: RegistryEntry): Candidate | undefined {
  const { target, devicePort } = entry;
  if (devicePort !== undefined) {
    const adapter = adapters.find(({ name }) => name === target);
    return adapter && { adapter, implied: { devicePort } };
  }
  if (target !== hostname()) return findPort(adapters, target);
  const adapter = adapters.find(({ problem }) => problem === undefined);
  return adapter && { adapter };
}
