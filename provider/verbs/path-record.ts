/** Reads the GIDs and the path record that rdma_cm has resolved for an id. */
import { formatIpv6 } from '../../ffi/libc/socket-address.js';
import { readPointer, viewAt } from '../../ffi/memory/memory.js';
import { ibvSaPathRec, rdmaCmId } from '../../ffi/rdma/rdmacm.js';
import type { FabricInfo, PathInfo } from '../routes.js';
import type { CmId } from './cm.js';

/** InfiniBand encodes a time as an exponent n, which stands for 4.096 µs × 2^n. */
export const TIME_UNIT_MS = 0.004096;

export function fabricInfoOf(id: CmId): FabricInfo {
  const { at } = rdmaCmId;
  const fields = id.fields();
  const gids = {
    sourceGid: formatIpv6(fields, at['route.addr.addr.ibaddr.sgid']),
    destinationGid: formatIpv6(fields, at['route.addr.addr.ibaddr.dgid']),
  };
  const address = readPointer(fields, at['route.path_rec']);
  if (address === 0) return gids;
  // The P_Key is read from the path record, since the id's own field is 0 on RoCE.
  const record = viewAt(address, ibvSaPathRec.size);
  return { ...gids, partitionKey: record.getUint16(ibvSaPathRec.at.pkey), path: pathOf(record) };
}

function pathOf(record: DataView): PathInfo {
  const { at } = ibvSaPathRec;
  return {
    mtu: 128 << record.getUint8(at.mtu),
    trafficClass: record.getUint8(at.traffic_class),
    hopLimit: record.getUint8(at.hop_limit),
    flowLabel: record.getUint32(at.flow_label),
    serviceLevel: record.getUint8(at.sl),
    sourceLid: record.getUint16(at.slid),
    destinationLid: record.getUint16(at.dlid),
    packetLifetime: TIME_UNIT_MS * 2 ** record.getUint8(at.packet_life_time),
  };
}
