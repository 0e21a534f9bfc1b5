/** Finds and opens ports through libibumad. */
import { readPointer, Scratch, viewAt } from '../ffi/memory/memory.js';
import { checkPlatform, stringAt } from '../ffi/native.js';
import { cannotOpen, describeFault, deviceNodeFault } from '../ffi/rdma/faults.js';
import { umad, Umad, umadCa, umadDeviceNode, umadPort } from '../ffi/rdma/umad.js';
import { DatError } from '../support/errors.js';
import { SystemError } from '../support/system-error.js';
import { listSystemFolder, readSystemFile } from '../support/system-files.js';
import { guidAt, portStateOf } from './attributes.js';
import type { Driver, LocalPortInfo, MadDeviceInfo } from './driver.js';
import { UmadPort } from './umad-port.js';

const KERNEL_NODES = '/sys/class/infiniband_mad';
/** The IsSMdisabled bit of CapabilityMask, set on a port that has no queue pair 0. */
const NO_SUBNET_MANAGEMENT = 1 << 10;

function load(): void {
  checkPlatform();
  try {
    umad();
  } catch (cause) {
    throw new DatError(
      'DAT_PROVIDER_NOT_FOUND',
      'libibumad from rdma-core could not be loaded; install it ' +
        '(apt-get install libibumad3, or dnf install libibumad)',
      { cause },
    );
  }
}

function deviceNames(): string[] {
  const head = umad().umad_get_ca_device_list();
  const names = [];
  for (let node = head; node !== 0;) {
    const view = viewAt(node, umadDeviceNode.size);
    names.push(stringAt(readPointer(view, umadDeviceNode.at.ca_name)));
    node = readPointer(view, umadDeviceNode.at.next);
  }
  umad().umad_free_ca_device_list(head);
  return names.sort((a, b) => a.localeCompare(b, 'en', { numeric: true }));
}

function describePort(address: number): LocalPortInfo {
  const view = viewAt(address, umadPort.size);
  const { at } = umadPort;
  const ethernet = stringAt(address + at.link_layer) === 'Ethernet';
  return {
    number: view.getInt32(at.portnum, true),
    guid: guidAt(view, at.port_guid),
    lid: view.getUint32(at.base_lid, true),
    state: portStateOf(view.getUint32(at.state, true)),
    subnetManagement: !ethernet && (view.getUint32(at.capmask) & NO_SUBNET_MANAGEMENT) === 0,
  };
}

/** Returns an empty array for a device that has been removed since it was listed. */
function describe(name: string): MadDeviceInfo[] {
  const { bytes, view } = new Scratch(umadCa.size);
  if (umad().umad_get_ca(name, bytes) < 0) return [];
  const ports = Array.from({ length: Umad.UMAD_CA_MAX_PORTS }, (_, number) =>
    readPointer(view, umadCa.at.ports + 8 * number),
  )
    .filter((address) => address !== 0)
    .map(describePort);
  const guid = guidAt(view, umadCa.at.node_guid);
  umad().umad_release_ca(bytes);
  return [{ name, guid, ports }];
}

/** Diagnoses a failure of `umad_open_port`, which returns EIO whatever the cause. */
function whyUnopened(device: string, port: number, error: SystemError): string {
  const node = listSystemFolder(KERNEL_NODES).find(
    (entry) =>
      entry.startsWith('umad') &&
      readSystemFile(`${KERNEL_NODES}/${entry}/ibdev`) === device &&
      readSystemFile(`${KERNEL_NODES}/${entry}/port`) === `${port}`,
  );
  if (node === undefined) return 'the kernel gives programs no access to it; modprobe ib_umad';
  const remedy = 'run as root, or grant read and write access';
  const fault = deviceNodeFault(`/dev/infiniband/${node}`, remedy);
  return fault === undefined ? error.message : describeFault(fault);
}

export const umadDriver: Driver = {
  list() {
    load();
    return deviceNames().flatMap(describe);
  },

  open(device, port, listener) {
    const descriptor = umad().umad_open_port(device, port);
    if (descriptor >= 0) return new UmadPort(descriptor, listener);
    const error = new SystemError('umad_open_port', descriptor);
    throw cannotOpen(`${device} port ${port}`, whyUnopened(device, port, error), error);
  },
};
