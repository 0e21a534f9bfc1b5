/** Checks the RDMA stack: rdma-core's libraries, the kernel's devices, their drivers and ports. */
import { existsSync } from 'node:fs';
import {
  connectionManagerFault,
  type Examination,
  examineAdapters,
  kernelDevices,
  libraryFault,
} from '../../provider/verbs/discovery.js';
import { type Finding, findingOf } from './finding.js';

export interface SystemReport {
  readonly findings: Finding[];
  /** The RDMA devices that should now open. */
  readonly usable: string[];
  /**
   * Whether every device's ports could be listed. Only then can a dat.conf name be called stale.
   */
  readonly complete: boolean;
}

/**
 * Checks the libraries, devices and ports. If an adapter is `wanted`, the faults of the others are
 * only warnings.
 */
export function checkSystem(wanted: string | undefined): SystemReport {
  const devices = kernelDevices();
  const missing = libraryFault();
  const examined = missing === undefined ? examineAdapters() : [];
  const cmFault = examined.length > 0 ? connectionManagerFault() : undefined;
  const findings: Finding[] = [
    missing === undefined
      ? { check: 'library', status: 'ok', message: 'libibverbs and librdmacm are installed' }
      : findingOf(missing, devices.length > 0 ? 'failed' : 'warning'),
    devices.length > 0
      ? { check: 'kernel-device', status: 'ok', message: `the kernel has ${devices.join(', ')}` }
      : noKernelDevice(),
    ...(cmFault === undefined ? [] : [findingOf(cmFault, 'failed')]),
    ...examined.flatMap((examination) => findingsOf(examination, wanted)),
  ];
  const adapters = examined.map(({ adapter }) => adapter);
  return {
    findings,
    usable: adapters.flatMap(({ name, problem }) => ((problem ?? cmFault) ? [] : name)),
    complete: adapters.filter(({ ports }) => ports.length > 0).length >= devices.length,
  };
}

function noKernelDevice(): Finding {
  const add = 'rdma link add rxe0 type rxe netdev <interface>';
  return {
    check: 'kernel-device',
    status: 'warning',
    message: 'the kernel has no RDMA device, so only the software device can be used',
    remedy: existsSync('/sys/module/rdma_rxe')
      ? `Soft-RoCE is loaded, but has to be put on a network interface (${add})`
      : `load your adapter's kernel driver, or use Soft-RoCE (modprobe rdma_rxe; ${add})`,
  };
}

function findingsOf({ adapter, faults }: Examination, wanted = adapter.name): Finding[] {
  const { name, ports, problem } = adapter;
  const status = problem !== undefined && name === wanted ? 'failed' : 'warning';
  const ready = ports.filter(({ state, addresses }) => state === 'active' && addresses.length > 0);
  return [
    ...ready.map(({ number, addresses }): Finding => {
      const message = `port ${number} is active, at ${addresses[0]}`;
      return { check: 'port', status: 'ok', adapter: name, message };
    }),
    ...faults.map((fault) => findingOf(fault, status, name)),
  ];
}
