/** libibverbs: its calls and constants. */
import { constants } from '../layout.js';
import { readPointer, viewAt } from '../memory/memory.js';
import { functionAt, lazyLibrary, type NativeFunction } from '../native.js';
import { ibvContext, ibvMw } from './verbs-structs.js';

export const verbs = lazyLibrary('libibverbs.so.1', {
  ibv_get_device_list: 'uintptr_t ibv_get_device_list(uintptr_t)',
  ibv_free_device_list: 'void ibv_free_device_list(uintptr_t)',
  ibv_open_device: 'uintptr_t ibv_open_device(uintptr_t)',
  ibv_query_device: 'int ibv_query_device(uintptr_t, uintptr_t)',
  ibv_query_port: 'int ibv_query_port(uintptr_t, uint8_t, uintptr_t)',
  ibv_query_gid_table: 'int64_t _ibv_query_gid_table(uintptr_t, uintptr_t, size_t, int, size_t)',
  ibv_is_fork_initialized: 'int ibv_is_fork_initialized()',
  ibv_fork_init: 'int ibv_fork_init()',
  ibv_get_async_event: 'int ibv_get_async_event(uintptr_t, uintptr_t)',
  ibv_ack_async_event: 'void ibv_ack_async_event(uintptr_t)',
  ibv_alloc_pd: 'uintptr_t ibv_alloc_pd(uintptr_t)',
  ibv_reg_mr_iova2: 'uintptr_t ibv_reg_mr_iova2(uintptr_t, uintptr_t, size_t, uint64_t, int)',
  ibv_create_comp_channel: 'uintptr_t ibv_create_comp_channel(uintptr_t)',
  ibv_create_cq: 'uintptr_t ibv_create_cq(uintptr_t, int, uintptr_t, uintptr_t, int)',
  ibv_resize_cq: 'int ibv_resize_cq(uintptr_t, int)',
  ibv_get_cq_event: 'int ibv_get_cq_event(uintptr_t, uintptr_t, uintptr_t)',
  ibv_ack_cq_events: 'void ibv_ack_cq_events(uintptr_t, uint32_t)',
  ibv_create_srq: 'uintptr_t ibv_create_srq(uintptr_t, uintptr_t)',
  ibv_modify_srq: 'int ibv_modify_srq(uintptr_t, uintptr_t, int)',
  ibv_create_qp: 'uintptr_t ibv_create_qp(uintptr_t, uintptr_t)',
  ibv_modify_qp: 'int ibv_modify_qp(uintptr_t, uintptr_t, int)',
  ibv_query_qp: 'int ibv_query_qp(uintptr_t, uintptr_t, int, uintptr_t)',
  ibv_wc_status_str: 'const char *ibv_wc_status_str(int)',
});

/** The calls that are inline in `verbs.h`, where they jump through the context's `ops` table. */
const OPERATIONS = {
  alloc_mw: ['uintptr_t', 'uintptr_t', 'int'],
  bind_mw: ['int', 'uintptr_t', 'uintptr_t', 'uintptr_t'],
  dealloc_mw: ['int', 'uintptr_t'],
  poll_cq: ['int', 'uintptr_t', 'int', 'uintptr_t'],
  req_notify_cq: ['int', 'uintptr_t', 'int'],
  post_srq_recv: ['int', 'uintptr_t', 'uintptr_t', 'uintptr_t'],
  post_send: ['int', 'uintptr_t', 'uintptr_t', 'uintptr_t'],
  post_recv: ['int', 'uintptr_t', 'uintptr_t', 'uintptr_t'],
};

const boundOperations = new Map<string, NativeFunction>();

const pointerAt = (address: number): number => readPointer(viewAt(address, 8), 0);

/**
 * Binds an entry of a context's `ops`. No entry is NULL: libibverbs fills gaps with a stub that
 * fails.
 */
export function operation(context: number, name: keyof typeof OPERATIONS): NativeFunction {
  const address = pointerAt(context + ibvContext.at[`ops.${name}`]);
  const key = `${name} ${address}`;
  const [result, ...parameters] = OPERATIONS[name];
  const bound = boundOperations.get(key) ?? functionAt(address, result, parameters);
  boundOperations.set(key, bound);
  return bound;
}

/** Returns the address of the driver's `dealloc_mw` for this window, for use as an exit hook. */
export function windowDeallocator(window: number): number {
  return pointerAt(pointerAt(window + ibvMw.at.context) + ibvContext.at['ops.dealloc_mw']);
}

export function deallocateWindow(window: number): number {
  return operation(pointerAt(window + ibvMw.at.context), 'dealloc_mw')(window);
}

export const Ibv = constants({
  IBV_TRANSPORT_IB: 0,
  IBV_TRANSPORT_IWARP: 1,
  IBV_LINK_LAYER_ETHERNET: 2,
  IBV_PORT_INIT: 2,
  IBV_PORT_ARMED: 3,
  IBV_PORT_ACTIVE: 4,
  IBV_PORT_ACTIVE_DEFER: 5,
  IBV_QPF_GRH_REQUIRED: 1,
  IBV_MTU_256: 1,
  IBV_GID_TYPE_ROCE_V1: 1,
  IBV_GID_TYPE_ROCE_V2: 2,
  IBV_ATOMIC_NONE: 0,
  IBV_FORK_DISABLED: 0,

  IBV_DEVICE_SRQ_RESIZE: 1 << 13,
  IBV_DEVICE_MEM_WINDOW: 1 << 17,
  IBV_DEVICE_MEM_WINDOW_TYPE_2A: 1 << 23,
  IBV_DEVICE_MEM_WINDOW_TYPE_2B: 1 << 24,

  IBV_ACCESS_LOCAL_WRITE: 1,
  IBV_ACCESS_REMOTE_WRITE: 2,
  IBV_ACCESS_REMOTE_READ: 4,
  IBV_ACCESS_REMOTE_ATOMIC: 8,
  IBV_ACCESS_MW_BIND: 16,
  IBV_ACCESS_RELAXED_ORDERING: 1 << 20,
  IBV_MW_TYPE_1: 1,
  IBV_MW_TYPE_2: 2,
  IBV_SRQ_MAX_WR: 1,

  IBV_QPT_RC: 2,
  IBV_QPS_INIT: 1,
  IBV_QPS_RTR: 2,
  IBV_QPS_RTS: 3,
  IBV_QPS_ERR: 6,
  IBV_QP_STATE: 1 << 0,
  IBV_QP_ACCESS_FLAGS: 1 << 3,
  IBV_QP_PKEY_INDEX: 1 << 4,
  IBV_QP_PORT: 1 << 5,
  IBV_QP_AV: 1 << 7,
  IBV_QP_PATH_MTU: 1 << 8,
  IBV_QP_TIMEOUT: 1 << 9,
  IBV_QP_RETRY_CNT: 1 << 10,
  IBV_QP_RNR_RETRY: 1 << 11,
  IBV_QP_RQ_PSN: 1 << 12,
  IBV_QP_MAX_QP_RD_ATOMIC: 1 << 13,
  IBV_QP_MIN_RNR_TIMER: 1 << 15,
  IBV_QP_SQ_PSN: 1 << 16,
  IBV_QP_MAX_DEST_RD_ATOMIC: 1 << 17,
  IBV_QP_DEST_QPN: 1 << 20,

  IBV_WR_RDMA_WRITE: 0,
  IBV_WR_RDMA_WRITE_WITH_IMM: 1,
  IBV_WR_SEND: 2,
  IBV_WR_SEND_WITH_IMM: 3,
  IBV_WR_RDMA_READ: 4,
  IBV_WR_ATOMIC_CMP_AND_SWP: 5,
  IBV_WR_ATOMIC_FETCH_AND_ADD: 6,
  IBV_WR_BIND_MW: 8,
  IBV_WR_SEND_WITH_INV: 9,
  IBV_SEND_FENCE: 1,
  IBV_SEND_SIGNALED: 2,
  IBV_SEND_SOLICITED: 4,
  IBV_SEND_INLINE: 8,

  IBV_WC_RECV_RDMA_WITH_IMM: 129,
  IBV_WC_WITH_IMM: 2,
  IBV_WC_IP_CSUM_OK: 4,
  IBV_WC_WITH_INV: 8,
});

export const WcStatus = constants({
  IBV_WC_SUCCESS: 0,
  IBV_WC_LOC_LEN_ERR: 1,
  IBV_WC_LOC_QP_OP_ERR: 2,
  IBV_WC_LOC_PROT_ERR: 4,
  IBV_WC_WR_FLUSH_ERR: 5,
  IBV_WC_MW_BIND_ERR: 6,
  IBV_WC_BAD_RESP_ERR: 7,
  IBV_WC_LOC_ACCESS_ERR: 8,
  IBV_WC_REM_INV_REQ_ERR: 9,
  IBV_WC_REM_ACCESS_ERR: 10,
  IBV_WC_REM_OP_ERR: 11,
  IBV_WC_RETRY_EXC_ERR: 12,
  IBV_WC_RNR_RETRY_EXC_ERR: 13,
  IBV_WC_REM_ABORT_ERR: 16,
});

export const AsyncEventType = constants({
  IBV_EVENT_CQ_ERR: 0,
  IBV_EVENT_QP_FATAL: 1,
  IBV_EVENT_QP_REQ_ERR: 2,
  IBV_EVENT_QP_ACCESS_ERR: 3,
  IBV_EVENT_COMM_EST: 4,
  IBV_EVENT_SQ_DRAINED: 5,
  IBV_EVENT_PATH_MIG: 6,
  IBV_EVENT_PATH_MIG_ERR: 7,
  IBV_EVENT_DEVICE_FATAL: 8,
  IBV_EVENT_PORT_ACTIVE: 9,
  IBV_EVENT_PORT_ERR: 10,
  IBV_EVENT_LID_CHANGE: 11,
  IBV_EVENT_PKEY_CHANGE: 12,
  IBV_EVENT_SM_CHANGE: 13,
  IBV_EVENT_SRQ_ERR: 14,
  IBV_EVENT_SRQ_LIMIT_REACHED: 15,
  IBV_EVENT_QP_LAST_WQE_REACHED: 16,
  IBV_EVENT_CLIENT_REREGISTER: 17,
  IBV_EVENT_GID_CHANGE: 18,
  IBV_EVENT_WQ_FATAL: 19,
});
