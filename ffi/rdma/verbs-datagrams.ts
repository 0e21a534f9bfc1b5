/** The part of libibverbs that only datagrams need. */
import { constants, pointer, struct, u32 } from '../layout.js';
import { lazyLibrary } from '../native.js';
import { sendHeader } from './verbs-structs.js';

export const datagramVerbs = lazyLibrary('libibverbs.so.1', {
  ibv_create_ah: 'uintptr_t ibv_create_ah(uintptr_t, void *)',
  ibv_init_ah_from_wc: 'int ibv_init_ah_from_wc(uintptr_t, uint8_t, void *, void *, void *)',
  ibv_attach_mcast: 'int ibv_attach_mcast(uintptr_t, void *, uint16_t)',
  ibv_detach_mcast: 'int ibv_detach_mcast(uintptr_t, void *, uint16_t)',
});

export const Datagram = constants({
  IBV_QPT_UD: 4,
  IBV_QP_QKEY: 1 << 6,
  IBV_QP_SQ_PSN: 1 << 16,
  IBV_WC_GRH: 1,
});

export const { 'sizeof(struct ibv_grh)': GRH_SIZE } = constants({ 'sizeof(struct ibv_grh)': 40 });

/** A send request, seen through the datagram member of its `wr` union. */
export const ibvUdWr = struct(
  'struct ibv_send_wr',
  { ...sendHeader, 'wr.ud.ah': pointer, 'wr.ud.remote_qpn': u32, 'wr.ud.remote_qkey': u32 },
  { prefix: true },
);
