/** librdmacm: its calls, structs and constants. */
import { array, constants, int, pointer, struct, u16, u32, u64, u8 } from '../layout.js';
import { sockaddrStorage } from '../libc/socket-address.js';
import { lazyLibrary } from '../native.js';
import { ibvAhAttr } from './verbs-structs.js';

export const rdmacm = lazyLibrary('librdmacm.so.1', {
  rdma_create_event_channel: 'uintptr_t rdma_create_event_channel()',
  rdma_get_cm_event: 'int rdma_get_cm_event(uintptr_t, uintptr_t)',
  rdma_ack_cm_event: 'int rdma_ack_cm_event(uintptr_t)',
  rdma_create_id: 'int rdma_create_id(uintptr_t, uintptr_t, uintptr_t, int)',
  rdma_bind_addr: 'int rdma_bind_addr(uintptr_t, void *)',
  rdma_listen: 'int rdma_listen(uintptr_t, int)',
  rdma_resolve_addr: 'int rdma_resolve_addr(uintptr_t, void *, void *, int)',
  rdma_resolve_route: 'int rdma_resolve_route(uintptr_t, int)',
  rdma_init_qp_attr: 'int rdma_init_qp_attr(uintptr_t, void *, void *)',
  rdma_connect: 'int rdma_connect(uintptr_t, void *)',
  rdma_accept: 'int rdma_accept(uintptr_t, void *)',
  rdma_reject: 'int rdma_reject(uintptr_t, void *, uint8_t)',
  rdma_establish: 'int rdma_establish(uintptr_t)',
  rdma_notify: 'int rdma_notify(uintptr_t, int)',
  rdma_disconnect: 'int rdma_disconnect(uintptr_t)',
});

/** The calls for options and multicast, bound separately since a plain connection needs neither. */
export const rdmacmExtras = lazyLibrary('librdmacm.so.1', {
  rdma_set_option: 'int rdma_set_option(uintptr_t, int, int, void *, size_t)',
  rdma_join_multicast_ex: 'int rdma_join_multicast_ex(uintptr_t, void *, uintptr_t)',
});

export const CmOption = constants({
  RDMA_OPTION_ID: 0,
  RDMA_OPTION_ID_TOS: 0,
  RDMA_CM_JOIN_MC_ATTR_ADDRESS: 1,
  RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS: 2,
  RDMA_MC_JOIN_FLAG_FULLMEMBER: 0,
  RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER: 1,
});

export const rdmaEventChannel = struct('struct rdma_event_channel', { fd: int });

export const rdmaCmId = struct(
  'struct rdma_cm_id',
  {
    verbs: pointer,
    channel: pointer,
    context: pointer,
    qp: pointer,
    'route.addr.src_storage': sockaddrStorage,
    'route.addr.dst_storage': sockaddrStorage,
    'route.addr.addr.ibaddr.sgid': array(u64, 2),
    'route.addr.addr.ibaddr.dgid': array(u64, 2),
    'route.addr.addr.ibaddr.pkey': u16,
    'route.path_rec': pointer,
    _path_count: u64,
    ps: int,
    port_num: u8,
  },
  { prefix: true },
);

export const rdmaConnParam = struct('struct rdma_conn_param', {
  private_data: pointer,
  private_data_len: u8,
  responder_resources: u8,
  initiator_depth: u8,
  flow_control: u8,
  retry_count: u8,
  rnr_retry_count: u8,
  srq: u8,
  qp_num: u32,
});

export const rdmaCmEvent = struct(
  'struct rdma_cm_event',
  { id: pointer, listen_id: pointer, event: int, status: int, 'param.conn': rdmaConnParam },
  { prefix: true },
);

/** `rdma_cm_event` with the `ud` member of its `param` union. */
export const rdmaUdEvent = struct(
  'struct rdma_cm_event',
  {
    _head: array(u64, 3),
    _private_data: array(u64, 2),
    'param.ud.ah_attr': ibvAhAttr,
    'param.ud.qp_num': u32,
    'param.ud.qkey': u32,
  },
  { prefix: true },
);

export const rdmaJoinAttr = struct('struct rdma_cm_join_mc_attr_ex', {
  comp_mask: u32,
  join_flags: u32,
  addr: pointer,
});

export const ibvSaPathRec = struct('struct ibv_sa_path_rec', {
  dgid: array(u64, 2),
  sgid: array(u64, 2),
  dlid: u16,
  slid: u16,
  raw_traffic: int,
  flow_label: u32,
  hop_limit: u8,
  traffic_class: u8,
  reversible: int,
  numb_path: u8,
  pkey: u16,
  sl: u8,
  mtu_selector: u8,
  mtu: u8,
  rate_selector: u8,
  rate: u8,
  packet_life_time_selector: u8,
  packet_life_time: u8,
  preference: u8,
});

export const PortSpace = constants({
  RDMA_PS_TCP: 0x0106,
  RDMA_PS_UDP: 0x0111,
  RDMA_PS_IB: 0x013f,
});

export const CmEventType = constants({
  RDMA_CM_EVENT_ADDR_RESOLVED: 0,
  RDMA_CM_EVENT_ADDR_ERROR: 1,
  RDMA_CM_EVENT_ROUTE_RESOLVED: 2,
  RDMA_CM_EVENT_ROUTE_ERROR: 3,
  RDMA_CM_EVENT_CONNECT_REQUEST: 4,
  RDMA_CM_EVENT_CONNECT_RESPONSE: 5,
  RDMA_CM_EVENT_CONNECT_ERROR: 6,
  RDMA_CM_EVENT_UNREACHABLE: 7,
  RDMA_CM_EVENT_REJECTED: 8,
  RDMA_CM_EVENT_ESTABLISHED: 9,
  RDMA_CM_EVENT_DISCONNECTED: 10,
  RDMA_CM_EVENT_DEVICE_REMOVAL: 11,
  RDMA_CM_EVENT_MULTICAST_JOIN: 12,
  RDMA_CM_EVENT_MULTICAST_ERROR: 13,
  RDMA_CM_EVENT_ADDR_CHANGE: 14,
});
