/** libibumad: its calls, structs and constants. Failures are negative errno values. */
import { array, constants, int, pointer, struct, u16, u32, u64, u8 } from '../layout.js';
import { lazyLibrary } from '../native.js';

export const umad = lazyLibrary('libibumad.so.3', {
  umad_get_ca_device_list: 'uintptr_t umad_get_ca_device_list()',
  umad_free_ca_device_list: 'void umad_free_ca_device_list(uintptr_t)',
  umad_get_ca: 'int umad_get_ca(const char *, void *)',
  umad_release_ca: 'int umad_release_ca(void *)',
  umad_open_port: 'int umad_open_port(const char *, int)',
  umad_close_port: 'int umad_close_port(int)',
  umad_register: 'int umad_register(int, int, int, uint8_t, void *)',
  umad_unregister: 'int umad_unregister(int, int)',
  umad_send: 'int umad_send(int, int, void *, int, int, int)',
  umad_recv: 'int umad_recv(int, void *, void *, int)',
});

export const Umad = constants({
  F_SETFD: 2,
  FD_CLOEXEC: 1,
  UMAD_CA_NAME_LEN: 20,
  UMAD_CA_MAX_PORTS: 10,
  UMAD_BASE_VERSION: 1,
  UMAD_QKEY: 0x80010000,
  UMAD_SMP_DIRECTION: 0x8000,
  UMAD_SMP_MAX_HOPS: 64,

  UMAD_CLASS_SUBN_LID_ROUTED: 0x01,
  UMAD_CLASS_SUBN_DIRECTED_ROUTE: 0x81,
  UMAD_CLASS_PERF_MGMT: 0x04,

  UMAD_METHOD_GET: 0x01,
  UMAD_METHOD_SET: 0x02,
  UMAD_METHOD_SEND: 0x03,
  UMAD_METHOD_TRAP: 0x05,
  UMAD_METHOD_TRAP_REPRESS: 0x07,
  UMAD_METHOD_GET_RESP: 0x81,
  UMAD_METHOD_RESP_MASK: 0x80,

  UMAD_STATUS_BUSY: 0x01,
  UMAD_STATUS_REDIRECT: 0x02,
  UMAD_STATUS_BAD_VERSION: 0x04,
  UMAD_STATUS_METHOD_NOT_SUPPORTED: 0x08,
  UMAD_STATUS_ATTR_NOT_SUPPORTED: 0x0c,
  UMAD_STATUS_INVALID_ATTR_VALUE: 0x1c,

  UMAD_SM_ATTR_NODE_DESC: 0x10,
  UMAD_SM_ATTR_NODE_INFO: 0x11,
  UMAD_SM_ATTR_PORT_INFO: 0x15,
});

const name = array(u8, Umad.UMAD_CA_NAME_LEN);

export const umadDeviceNode = struct('struct umad_device_node', {
  next: pointer,
  ca_name: pointer,
});

export const umadCa = struct('struct umad_ca', {
  ca_name: name,
  node_type: u32,
  numports: int,
  fw_ver: array(u8, 20),
  ca_type: array(u8, 40),
  hw_ver: array(u8, 20),
  node_guid: u64,
  system_guid: u64,
  ports: array(pointer, Umad.UMAD_CA_MAX_PORTS),
});

export const umadPort = struct('struct umad_port', {
  ca_name: name,
  portnum: int,
  base_lid: u32,
  lmc: u32,
  sm_lid: u32,
  sm_sl: u32,
  state: u32,
  phys_state: u32,
  rate: u32,
  capmask: u32,
  gid_prefix: u64,
  port_guid: u64,
  pkeys_size: u32,
  pkeys: pointer,
  link_layer: name,
});

/** The header that precedes each MAD in the buffers of `umad_send` and `umad_recv`. */
export const ibUserMad = struct('struct ib_user_mad', {
  agent_id: u32,
  status: u32,
  timeout_ms: u32,
  retries: u32,
  length: u32,
  'addr.qpn': u32,
  'addr.qkey': u32,
  'addr.lid': u16,
  'addr.sl': u8,
  'addr.path_bits': u8,
  'addr.grh_present': u8,
  'addr.gid_index': u8,
  'addr.hop_limit': u8,
  'addr.traffic_class': u8,
  'addr.gid': array(u8, 16),
  'addr.flow_label': u32,
  'addr.pkey_index': u16,
  'addr.reserved': array(u8, 6),
});

/** The common header that every MAD starts with. */
export const umadHeader = struct('struct umad_hdr', {
  base_version: u8,
  mgmt_class: u8,
  class_version: u8,
  method: u8,
  status: u16,
  class_specific: u16,
  tid: u64,
  attr_id: u16,
  resv: u16,
  attr_mod: u32,
});

/** A subnet management packet. */
export const umadSmp = struct('struct umad_smp', {
  _before: array(u8, 6),
  hop_ptr: u8,
  hop_cnt: u8,
  _rest_of_header: array(u64, 2),
  mkey: u64,
  dr_slid: u16,
  dr_dlid: u16,
  reserved: array(u8, 28),
  data: array(u8, 64),
  initial_path: array(u8, Umad.UMAD_SMP_MAX_HOPS),
  return_path: array(u8, Umad.UMAD_SMP_MAX_HOPS),
});
