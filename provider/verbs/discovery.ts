/** Finds devices, and says what keeps one from being used. */
import { accessSync, constants, existsSync } from 'node:fs';
import { isIP } from 'node:net';
import { destroy } from '../../ffi/ledger.js';
import { readPointer, Scratch, viewAt } from '../../ffi/memory.js';
import { stringAt } from '../../ffi/native.js';
import { rdmacm } from '../../ffi/rdmacm.js';
import { ibvDevice } from '../../ffi/verbs-structs.js';
import { Ibv, verbs } from '../../ffi/verbs.js';
import type { AdapterInfo } from '../attributes.js';
import type { DeviceOptions } from '../contract.js';
import { DatError } from '../errors.js';
import { findAddress, listSystemFolder, readSystemFile } from './addresses.js';
import { created } from './calls.js';
import { type DeviceFacts, type Port, queryDevice } from './query.js';

const KERNEL_DEVICES = '/sys/class/infiniband';
const KERNEL_NODES = '/sys/class/infiniband_verbs';
const CM_NODE = '/dev/infiniband/rdma_cm';

export interface OpenedDevice {
  readonly context: number;
  readonly facts: DeviceFacts;
  readonly port: Port;
  /** The port's addresses, the chosen one first. */
  readonly addresses: readonly string[];
}

function load(library: () => unknown, name: string, debianPackages: string): void {
  try {
    library();
  } catch (cause) {
    throw new DatError(
      'DAT_PROVIDER_NOT_FOUND',
      `${name} from rdma-core 35 or later could not be loaded; install it ` +
        `(apt-get install ${debianPackages}, or dnf install ${name})`,
      { cause },
    );
  }
}

/** Lends out the devices that libibverbs has a driver for, by name. */
function withDevices<Result>(use: (devices: Map<string, number>) => Result): Result {
  load(verbs, 'libibverbs', 'libibverbs1 ibverbs-providers');
  load(rdmacm, 'librdmacm', 'librdmacm1');
  const count = new Scratch(4);
  const list = verbs().ibv_get_device_list(count.address);
  // With no RDMA in the kernel there is not even an empty list.
  if (list === 0) return use(new Map());
  try {
    const devices = Array.from({ length: count.view.getInt32(0, true) }, (_, index) =>
      readPointer(viewAt(list + 8 * index, 8), 0),
    );
    return use(new Map(devices.map((device) => [stringAt(device + ibvDevice.at.name), device])));
  } finally {
    verbs().ibv_free_device_list(list);
  }
}

function openAndQuery(device: number): { context: number; facts: DeviceFacts } {
  const transport = viewAt(device, ibvDevice.size).getInt32(ibvDevice.at.transport_type, true);
  if (transport !== Ibv.IBV_TRANSPORT_IB && transport !== Ibv.IBV_TRANSPORT_IWARP) {
    throw new DatError('DAT_MODEL_NOT_SUPPORTED', 'it is not InfiniBand, RoCE or iWARP');
  }
  const context = created('context', 'ibv_open_device', verbs().ibv_open_device(device));
  try {
    return { context, facts: queryDevice(context, transport === Ibv.IBV_TRANSPORT_IWARP) };
  } catch (error) {
    destroy('context', context);
    throw error;
  }
}

function nodeOf(name: string): string | undefined {
  const node = listSystemFolder(KERNEL_NODES).find(
    (entry) => readSystemFile(`${KERNEL_NODES}/${entry}/ibdev`) === name,
  );
  return node === undefined ? undefined : `/dev/infiniband/${node}`;
}

/** Why libibverbs leaves out a device that the kernel has. */
function whyUnlisted(name: string): string {
  const node = nodeOf(name);
  if (node === undefined) return 'the kernel gives programs no access to it; modprobe ib_uverbs';
  if (!existsSync(node)) return `${node} is missing; in a container, pass /dev/infiniband in`;
  return 'libibverbs has no driver for it; install one (apt-get install ibverbs-providers)';
}

/** rdma-core tries a second path after a refusal, so its own errno is that path's ENOENT. */
function whyNodeIsClosed(node: string | undefined): string | undefined {
  if (node === undefined || !existsSync(node)) return undefined;
  try {
    accessSync(node, constants.R_OK | constants.W_OK);
    return undefined;
  } catch {
    return `this user may not open ${node}; grant read and write access, as rdma-core's udev rules do`;
  }
}

function whyUnopened(name: string, error: unknown): string {
  return whyNodeIsClosed(nodeOf(name)) ?? (error as Error).message;
}

/** Why rdma_cm gave no event channel. */
export function whyNoConnectionManager(error: unknown): string {
  if (!existsSync(CM_NODE)) return `${CM_NODE} is missing; modprobe rdma_ucm`;
  return whyNodeIsClosed(CM_NODE) ?? (error as Error).message;
}

function problemOf({ info, transport }: Port): string | undefined {
  const link = info.interface ?? 'its network interface';
  if (info.state === 'down') {
    return `port ${info.number} is down; check the cable, and bring up ${link} (ip link set)`;
  }
  if (info.state !== 'active') {
    return `port ${info.number} is ${info.state}, not active; run a subnet manager, such as opensm`;
  }
  if (info.addresses.length > 0) return undefined;
  return transport === 'infiniband' && info.interface === undefined
    ? `port ${info.number} has no IP address; modprobe ib_ipoib and give the new interface one`
    : `port ${info.number} has no IP address; give ${link} one (ip address add)`;
}

function problemOfAll(ports: readonly Port[]): string | undefined {
  const problems = ports.map(problemOf);
  return problems.includes(undefined) ? undefined : problems.join('; ');
}

function describeUnusable(name: string, problem: string): AdapterInfo {
  const iwarp = readSystemFile(`${KERNEL_DEVICES}/${name}/node_type`).includes('RNIC');
  const ethernet = readSystemFile(`${KERNEL_DEVICES}/${name}/ports/1/link_layer`) === 'Ethernet';
  const transport = iwarp ? 'iwarp' : ethernet ? 'roce' : 'infiniband';
  return { name, provider: 'verbs', transport, ports: [], problem };
}

function describe(name: string, device: number | undefined): AdapterInfo {
  if (device === undefined) return describeUnusable(name, whyUnlisted(name));
  try {
    const { context, facts } = openAndQuery(device);
    destroy('context', context);
    const problem = problemOfAll(facts.ports);
    return {
      name,
      provider: 'verbs',
      transport: facts.ports[0].transport,
      guid: facts.guid,
      ports: facts.ports.map((port) => port.info),
      ...(problem !== undefined && { problem }),
    };
  } catch (error) {
    return describeUnusable(name, whyUnopened(name, error));
  }
}

export function listAdapters(): AdapterInfo[] {
  return withDevices((devices) =>
    [...new Set([...devices.keys(), ...listSystemFolder(KERNEL_DEVICES)])]
      .sort((a, b) => a.localeCompare(b, 'en', { numeric: true }))
      .map((name) => describe(name, devices.get(name))),
  );
}

function choosePort(
  name: string,
  ports: readonly Port[],
  { address, devicePort }: DeviceOptions,
): Pick<OpenedDevice, 'port' | 'addresses'> {
  const allowed = ports.filter(({ info }) => (devicePort ?? info.number) === info.number);
  if (allowed.length === 0) {
    const message = `${name} has no port ${String(devicePort)}; its last is ${ports.length}`;
    throw new DatError('DAT_INVALID_PARAMETER', message);
  }
  const problem = problemOfAll(allowed);
  if (problem !== undefined) throw cannotOpen(name, problem);
  const usable = allowed.filter((port) => problemOf(port) === undefined);
  if (address === undefined) return { port: usable[0], addresses: usable[0].info.addresses };
  for (const port of isIP(address) === 0 ? [] : usable) {
    const chosen = findAddress(port.info.addresses, address);
    if (chosen !== undefined) {
      return { port, addresses: [...new Set([chosen, ...port.info.addresses])] };
    }
  }
  const known = usable.flatMap((port) => port.info.addresses).join(', ');
  throw new DatError('DAT_INVALID_ADDRESS', `${name} has no address ${address}; it has ${known}`);
}

export function cannotOpen(name: string, problem: string, cause?: unknown): DatError {
  return new DatError('DAT_PROVIDER_NOT_FOUND', `Could not open ${name}: ${problem}`, { cause });
}

/** Opens a context of our own. The caller closes it. */
export function openDevice(name: string, options: DeviceOptions): OpenedDevice {
  const { context, facts } = withDevices((devices) => {
    const device = devices.get(name);
    if (device === undefined) {
      const inKernel = listSystemFolder(KERNEL_DEVICES).includes(name);
      throw cannotOpen(name, inKernel ? whyUnlisted(name) : 'there is no such device');
    }
    // Since Linux 5.12 a fork leaves pinned pages alone, and this reports that nothing is needed.
    if (verbs().ibv_is_fork_initialized() === Ibv.IBV_FORK_DISABLED) verbs().ibv_fork_init();
    try {
      return openAndQuery(device);
    } catch (error) {
      throw cannotOpen(name, whyUnopened(name, error), error);
    }
  });
  try {
    return { context, facts, ...choosePort(name, facts.ports, options) };
  } catch (error) {
    destroy('context', context);
    throw error;
  }
}
