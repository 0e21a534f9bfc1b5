/** A device's attributes, and the driver bugs to work around. No other file looks at the vendor. */
import { Ibv } from '../../ffi/rdma/verbs.js';
import type { AdapterAttributes } from '../attributes.js';
import type { OpenedDevice } from './discovery.js';
import { deepestSendQueue, hasWindows } from './probes.js';
import type { Transport } from './query.js';
import { HIDDEN_SEGMENTS } from './routing-headers.js';

/** The `vendor_id`s of Soft-RoCE (rxe), which reported 0 before Linux 5.8. */
const RXE_VENDORS = [0xffffff, 0];
const SIW_VENDOR = 0x626d74;
/** mlx4 and mlx5 report the company's OUI, and some firmware its PCI id. */
const MELLANOX_VENDORS = [0x02c9, 0x15b3];
const INTEL_VENDOR = 0x8086;
const BROADCOM_VENDOR = 0x14e4;

/** 101 and 48 are the limits of irdma on the E810 and the X722, and 96 that of bnxt_re. */
const INLINE_SIZES = [128, 101, 96, 64, 48, 32, 0];
const MELLANOX_MAX_WINDOW_SIZE = 2 ** 31;

/**
 * The most entries in a dispatcher. It may span several `ibv_cq`s, so `max_cqe` does not limit it.
 */
const MAX_DISPATCHER_CAPACITY = 1 << 22;
/** To rdma_cm, a read depth of 255 means "the device's limit". */
const MAX_READ_DEPTH = 254;
const MAX_MESSAGE_SIZE = 2 ** 31 - 1;

/** An open device's limits and driver bugs. Below, rxe is Soft-RoCE and siw is soft-iWARP. */
export interface Profile {
  readonly attributes: AdapterAttributes;
  readonly transport: Transport;
  readonly iwarp: boolean;
  /** The port's addresses, the chosen one first. */
  readonly addresses: readonly string[];
  readonly isAddressChosen: boolean;
  /** `max_cqe`: the most entries in one `ibv_cq`. */
  readonly maxCompletions: number;
  readonly mtu: number;
  readonly hasType1Windows: boolean;
  /** Values of `max_inline_data` to try in order, since verbs has no query for the limit. */
  readonly inlineSizes: readonly number[];
  /**
   * siw, irdma, bnxt_re: a receive or a read of no bytes must still have one segment. mlx5 must not
   * get one, since its SRQ takes a length of 0 as 2 GiB.
   */
  readonly needsSegment: boolean;
  /** bnxt_re: a failed `ibv_resize_cq` unmaps the live ring, and a slow one spins for seconds. */
  readonly avoidsResize: boolean;
  /** siw: unlike other iWARP devices, it also fills a read's sink that lacks remote write. */
  readonly readsIntoAnySink: boolean;
  /** iWARP: siw refuses a fenced read, and cxgb4 ignores the fence of a read or a write. */
  readonly fencesInSoftware: boolean;
  /** rxe: a message too long for its receive completes with `IBV_WC_LOC_QP_OP_ERR`. */
  readonly misreportsLongMessages: boolean;
  /** siw: a request on a dead TCP connection completes with `IBV_WC_LOC_QP_OP_ERR`. */
  readonly misreportsLostPeers: boolean;
  /**
   * siw: `rdma_accept` sends the MPA reply before it sets the socket's `sk_data_ready`, so input
   * that arrives in between stays unread until more arrives.
   */
  readonly missesEarlyInput: boolean;
  /**
   * siw: `ibv_query_qp` swaps the two read depths, and rounds them up. A requester's
   * `RDMA_CM_EVENT_ESTABLISHED` has its exact ORD, as `responder_resources`.
   */
  readonly swapsReadDepths: boolean;
  /** siw: its library takes a queue whose mmap offset is 0x90000 for an error, and destroys it. */
  readonly refusesOneOffset: boolean;
  /** siw: a send or a write may complete before a read that was posted ahead of it. */
  readonly reordersRequests: boolean;
  /**
   * rxe: after a lost packet, a read that is in flight together with a send may succeed with only
   * part of its bytes: see docs/verbs.md. It also `fencesInSoftware`.
   */
  readonly failsMixedReads: boolean;
  /**
   * rxe: the first failed CQE shows that the unsignalled requests before it succeeded. cxgb4 can pass
   * over one that failed, so elsewhere they count as flushed.
   */
  readonly confirmsOnError: boolean;
}

/** The CQ entries that each queue pair needs for `SendQueue.postEmptyRead`. */
export const emptyReadEntries = ({ missesEarlyInput }: Profile): number => Number(missesEarlyInput);

export function profileOf(name: string, opened: OpenedDevice): Profile {
  const { context, facts, port, addresses, isAddressChosen } = opened;
  const { field } = facts;
  const { transport } = port;
  const iwarp = transport === 'iwarp';
  const rxe = transport === 'roce' && RXE_VENDORS.includes(field('vendor_id'));
  const siw = field('vendor_id') === SIW_VENDOR;
  const mellanox = MELLANOX_VENDORS.includes(field('vendor_id'));
  const broadcom = field('vendor_id') === BROADCOM_VENDOR;
  const can = (flags: number): boolean => (field('device_cap_flags') & flags) !== 0;

  const maxCompletions = field('max_cqe');
  const sharedQueues = field('max_srq') > 0;
  const maxSegments = Math.min(field('max_sge'), sharedQueues ? field('max_srq_sge') : Infinity);
  const type1 = can(Ibv.IBV_DEVICE_MEM_WINDOW) && hasWindows(context, Ibv.IBV_MW_TYPE_1);
  const type2 =
    can(Ibv.IBV_DEVICE_MEM_WINDOW_TYPE_2A | Ibv.IBV_DEVICE_MEM_WINDOW_TYPE_2B) &&
    hasWindows(context, Ibv.IBV_MW_TYPE_2);
  const reportedDepth = Math.min(field('max_qp_wr'), maxCompletions);
  const depth = mellanox
    ? Math.min(deepestSendQueue(context, field('max_qp_wr')), reportedDepth)
    : reportedDepth;
  const { mtu = 256 } = port.info;
  const datagrams = {
    maxSize: mtu,
    maxSegments: maxSegments - HIDDEN_SEGMENTS,
    maxPrivateData: { connect: 180, accept: 136, reject: 136 },
  };

  return {
    transport,
    mtu,
    iwarp,
    addresses,
    isAddressChosen,
    maxCompletions,
    hasType1Windows: type1,
    inlineSizes: siw ? [80] : INLINE_SIZES,
    needsSegment: siw || broadcom || field('vendor_id') === INTEL_VENDOR,
    avoidsResize: broadcom,
    readsIntoAnySink: siw,
    fencesInSoftware: iwarp || rxe,
    misreportsLongMessages: rxe,
    misreportsLostPeers: siw,
    missesEarlyInput: siw,
    swapsReadDepths: siw,
    refusesOneOffset: siw,
    reordersRequests: siw,
    failsMixedReads: rxe,
    confirmsOnError: rxe,
    attributes: {
      name,
      provider: 'verbs',
      transport,
      address: addresses[0],
      devicePort: port.info.number,
      maxQueueDepth: depth,
      ...(depth < reportedDepth && { maxReceiveQueueDepth: reportedDepth }),
      maxSharedQueueDepth: sharedQueues ? Math.min(field('max_srq_wr'), maxCompletions) : 0,
      maxDispatcherCapacity: MAX_DISPATCHER_CAPACITY,
      maxSegments,
      maxReadSegments: Math.min(Math.max(field('max_sge_rd'), 1), maxSegments),
      maxReadsIn: Math.min(field('max_qp_rd_atom'), MAX_READ_DEPTH),
      maxReadsOut: Math.min(field('max_qp_init_rd_atom'), MAX_READ_DEPTH),
      maxMessageSize: Math.min(port.maxMessageSize, MAX_MESSAGE_SIZE),
      maxRegionSize: facts.maxRegionSize,
      // On iWARP, `private_data_len` (at most 255) must also cover 4 bytes for the IRD and ORD.
      maxPrivateData: iwarp
        ? { connect: 251, accept: 251, reject: 251 }
        : { connect: 56, accept: 196, reject: 148 },
      padsPrivateData: !iwarp,
      placesOnCompletion: !iwarp,
      sendWaitsForReceive: !iwarp,
      needsTargetProgress: false,
      directMemoryAccess: true,
      immediateData: !iwarp,
      atomics: !iwarp && field('atomic_cap') !== Ibv.IBV_ATOMIC_NONE,
      solicitedNotification: !siw,
      zeroBasedRegions: !siw,
      windows: type1 || type2,
      endpointWindows: type2,
      ...(mellanox && { maxWindowSize: MELLANOX_MAX_WINDOW_SIZE }),
      enforcesWindowBounds: (type1 || type2) && !rxe,
      growsSharedQueues: sharedQueues && can(Ibv.IBV_DEVICE_SRQ_RESIZE),
      ...(!iwarp && datagrams.maxSegments > 0 && { datagrams }),
    },
  };
}
