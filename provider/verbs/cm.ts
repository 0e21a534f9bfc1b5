/**
 * Thin wrappers of `rdma_event_channel` and `rdma_cm_id`, with one method for each rdma_cm call.
 */
import { closeSync, openSync } from 'node:fs';
import { checked } from '../../ffi/libc/errno.js';
import { libc, O_CLOEXEC } from '../../ffi/libc/libc.js';
import { decodeSocketAddress, encodeSocketAddress } from '../../ffi/libc/socket-address.js';
import { readPointer, Scratch, viewAt, writePointer } from '../../ffi/memory/memory.js';
import { stringAt } from '../../ffi/native.js';
import { destroy, own } from '../../ffi/ownership.js';
import {
  CmEventType,
  CmOption,
  rdmacm,
  rdmaCmEvent,
  rdmacmExtras,
  rdmaCmId,
  rdmaConnParam,
  rdmaEventChannel,
  rdmaJoinAttr,
  rdmaUdEvent,
} from '../../ffi/rdma/rdmacm.js';
import { verbsLibc } from '../../ffi/rdma/verbs-libc.js';
import { ibvAhAttr, ibvContext, ibvDevice, ibvQpAttr } from '../../ffi/rdma/verbs-structs.js';
import { AsyncEventType } from '../../ffi/rdma/verbs.js';
import type { SocketAddress } from '../attributes.js';
import { created } from './calls.js';
import type { DescriptorReader } from './event-descriptors.js';

/**
 * The reads and atomics that a queue pair serves at once (`responder_resources`), and issues at
 * once (`initiator_depth`).
 */
export interface ReadDepths {
  readonly readsIn: number;
  readonly readsOut: number;
}

/** The fields of an `rdma_conn_param`. */
export interface ConnParam extends ReadDepths {
  readonly privateData: Uint8Array;
  readonly qpNumber: number;
  readonly usesSharedQueue: boolean;
  readonly retryCount: number;
  readonly rnrRetryCount: number;
}

/** A copy of an `rdma_cm_event`, which has been acknowledged already. */
export interface CmEvent extends ReadDepths {
  /** A `CmEventType`. */
  readonly type: number;
  /** A negative errno, or the transport's reject reason. */
  readonly status: number;
  readonly privateData: Uint8Array;
  /** The id concerned: for a connection request, a new one. */
  readonly id: CmId;
  /**
   * `param.ud`, valid only in a lookup's reply and a multicast join. `path` is its `ibv_ah_attr`.
   */
  readonly datagram: {
    readonly queuePair: number;
    readonly qkey: number;
    readonly path: Uint8Array;
  };
}

export const RESOLVE_TIMEOUT_MS = 4000;

/** The parameters of a service lookup (SIDR) or its reply, which carry only these two fields. */
export function lookupConnParam(privateData: Uint8Array, qpNumber: number): ConnParam {
  const unused = { readsIn: 0, readsOut: 0, retryCount: 0, rnrRetryCount: 0 };
  return { ...unused, usesSharedQueue: false, privateData, qpNumber };
}

const MAX_PRIVATE_DATA = 255;
const PATH = rdmaUdEvent.at['param.ud.ah_attr'];
const PARAMETERS = rdmaCmEvent.at['param.conn'];
const DATA_POINTER = PARAMETERS + rdmaConnParam.at.private_data;
const DATA_LENGTH = PARAMETERS + rdmaConnParam.at.private_data_len;

export class CmChannel implements DescriptorReader {
  readonly descriptor: number;
  private readonly handle: number;
  private readonly ids = new Map<number, CmId>();
  private readonly pointer = new Scratch(8);
  private readonly event = new Scratch(rdmaUdEvent.size);
  private readonly privateData = new Scratch(MAX_PRIVATE_DATA);
  private closed = false;

  constructor() {
    const channel = rdmacm().rdma_create_event_channel();
    this.handle = created('cm-channel', 'rdma_create_event_channel', channel);
    this.descriptor = viewAt(channel, rdmaEventChannel.size).getInt32(rdmaEventChannel.at.fd, true);
  }

  createId(portSpace: number): CmId {
    const { address, view } = this.pointer;
    checked('rdma_create_id', rdmacm().rdma_create_id(this.handle, address, 0, portSpace));
    return this.adopt(readPointer(view, 0));
  }

  read(): void {
    while (!this.closed && this.fetch()) this.dispatch();
  }

  close(): void {
    this.closed = true;
    for (const id of this.ids.values()) id.destroy();
    destroy('cm-channel', this.handle);
  }

  private adopt(handle: number): CmId {
    own('cm-id', handle);
    const id = new CmId(handle, () => this.ids.delete(handle));
    this.ids.set(handle, id);
    return id;
  }

  /**
   * Copies the next event and acknowledges it; returns `false` if there is none. `rdma_destroy_id`
   * blocks on an unacknowledged event, and `worker.terminate()` can stop this thread at any call of
   * a JavaScript function. So only native functions are called between the get and the
   * acknowledgement.
   */
  private fetch(): boolean {
    const { rdma_get_cm_event, rdma_ack_cm_event } = rdmacm();
    const { memcpy } = verbsLibc();
    const { view } = this.event;
    if (rdma_get_cm_event(this.handle, this.pointer.address) !== 0) return false;
    const event = this.pointer.view.getBigUint64(0, true);
    memcpy(this.event.address, event, rdmaUdEvent.size);
    const data = view.getBigUint64(DATA_POINTER, true);
    if (data === 0n) view.setUint8(DATA_LENGTH, 0);
    else memcpy(this.privateData.address, data, view.getUint8(DATA_LENGTH));
    rdma_ack_cm_event(event);
    return true;
  }

  private dispatch(): void {
    const { view } = this.event;
    const type = view.getInt32(rdmaCmEvent.at.event, true);
    const handle = readPointer(view, rdmaCmEvent.at.id);
    const isRequest = type === CmEventType.RDMA_CM_EVENT_CONNECT_REQUEST;
    const id = isRequest ? this.adopt(handle) : this.ids.get(handle);
    if (id === undefined) return;
    const recipient = isRequest ? this.ids.get(readPointer(view, rdmaCmEvent.at.listen_id)) : id;
    recipient?.onEvent?.({
      type,
      id,
      status: view.getInt32(rdmaCmEvent.at.status, true),
      privateData: this.privateData.bytes.slice(0, view.getUint8(DATA_LENGTH)),
      readsIn: view.getUint8(PARAMETERS + rdmaConnParam.at.responder_resources),
      readsOut: view.getUint8(PARAMETERS + rdmaConnParam.at.initiator_depth),
      datagram: {
        queuePair: view.getUint32(rdmaUdEvent.at['param.ud.qp_num'], true),
        qkey: view.getUint32(rdmaUdEvent.at['param.ud.qkey'], true),
        path: this.event.bytes.slice(PATH, PATH + ibvAhAttr.size),
      },
    });
  }
}

/** An `rdma_cm_id`. Its methods throw a `SystemError`, and must not be called after `destroy`. */
export class CmId {
  onEvent: ((event: CmEvent) => void) | undefined;
  destroyed = false;

  constructor(
    private readonly handle: number,
    private readonly onDestroy: () => void,
  ) {}

  get local(): SocketAddress {
    return decodeSocketAddress(this.fields(), rdmaCmId.at['route.addr.src_storage']);
  }

  get remote(): SocketAddress {
    return decodeSocketAddress(this.fields(), rdmaCmId.at['route.addr.dst_storage']);
  }

  /** The device that the kernel has tied this id to, if any. */
  get deviceName(): string | undefined {
    const context = this.libraryContext();
    return context && stringAt(readPointer(context, ibvContext.at.device) + ibvDevice.at.name);
  }

  bind(address: SocketAddress): void {
    const { bytes } = encodeSocketAddress(address);
    checked('rdma_bind_addr', rdmacm().rdma_bind_addr(this.handle, bytes));
  }

  listen(backlog: number): void {
    checked('rdma_listen', rdmacm().rdma_listen(this.handle, backlog));
  }

  /** `source` is `undefined` for an id that is bound already. */
  resolveAddress(
    source: SocketAddress | undefined,
    destination: SocketAddress,
    timeout: number,
  ): void {
    const [from, to] = [source, destination].map((end) =>
      end ? encodeSocketAddress(end).bytes : null,
    );
    checked('rdma_resolve_addr', rdmacm().rdma_resolve_addr(this.handle, from, to, timeout));
  }

  resolveRoute(timeout: number, typeOfService: number | undefined): void {
    if (typeOfService !== undefined) {
      const { RDMA_OPTION_ID: level, RDMA_OPTION_ID_TOS: name } = CmOption;
      const value = Uint8Array.of(typeOfService);
      checked(
        'rdma_set_option',
        rdmacmExtras().rdma_set_option(this.handle, level, name, value, 1),
      );
    }
    checked('rdma_resolve_route', rdmacm().rdma_resolve_route(this.handle, timeout));
  }

  /** The `ibv_qp_attr` and mask that take a queue pair to `state` on this id's path. */
  queuePairAttributes(state: number): { attributes: Scratch; mask: number } {
    const attributes = new Scratch(ibvQpAttr.size);
    const mask = new Int32Array(1);
    attributes.view.setInt32(ibvQpAttr.at.qp_state, state, true);
    checked('rdma_init_qp_attr', rdmacm().rdma_init_qp_attr(this.handle, attributes.bytes, mask));
    return { attributes, mask: mask[0] };
  }

  connect(parameters: ConnParam): void {
    checked('rdma_connect', rdmacm().rdma_connect(this.handle, encode(parameters)));
  }

  accept(parameters: ConnParam): void {
    checked('rdma_accept', rdmacm().rdma_accept(this.handle, encode(parameters)));
  }

  join(group: string, sendOnly: boolean): void {
    const name = encodeSocketAddress({ address: group, port: 0 }).bytes;
    const { at, size } = rdmaJoinAttr;
    const { address, bytes, view } = new Scratch(size + name.length);
    const given = CmOption.RDMA_CM_JOIN_MC_ATTR_ADDRESS | CmOption.RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS;
    const { RDMA_MC_JOIN_FLAG_FULLMEMBER: full, RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER: sender } =
      CmOption;
    bytes.set(name, size);
    view.setUint32(at.comp_mask, given, true);
    view.setUint32(at.join_flags, sendOnly ? sender : full, true);
    writePointer(view, at.addr, address + size);
    // The join event has this call's context argument in `private_data`. It is NULL, so that
    // `fetch` does not copy from it.
    checked('rdma_join_multicast', rdmacmExtras().rdma_join_multicast_ex(this.handle, bytes, 0));
  }

  /** Sends the RTU, the handshake's last message. Call it once the queue pair is in RTS. */
  establish(): void {
    checked('rdma_establish', rdmacm().rdma_establish(this.handle));
  }

  /** `rdma_notify`: data has arrived, so the connection is established even if the RTU was lost. */
  notifyEstablished(): void {
    rdmacm().rdma_notify(this.handle, AsyncEventType.IBV_EVENT_COMM_EST);
  }

  /**
   * `rdma_reject`. Its result is ignored, since it fails only if the requester has gone already.
   */
  reject(privateData: Uint8Array): void {
    const data = privateData.length === 0 ? null : privateData;
    rdmacm().rdma_reject(this.handle, data, privateData.length);
  }

  /** `rdma_disconnect`. Returns whether there was a connection to end. */
  disconnect(): boolean {
    return rdmacm().rdma_disconnect(this.handle) === 0;
  }

  /**
   * Lets the kernel finish removing a device, which it cannot while the device is open. librdmacm
   * opens a context of its own on each device and has no call to close it, so this replaces that
   * context's descriptors with /dev/null. Call it only for a device that has been removed.
   */
  releaseRemovedDevice(): void {
    const context = this.libraryContext();
    if (context === undefined) return;
    const devNull = openSync('/dev/null', 'r');
    for (const field of [ibvContext.at.cmd_fd, ibvContext.at.async_fd]) {
      libc().dup3(devNull, context.getInt32(field, true), O_CLOEXEC);
    }
    closeSync(devNull);
  }

  destroy(): void {
    if (this.destroyed) return;
    this.destroyed = true;
    this.onDestroy();
    destroy('cm-id', this.handle);
  }

  /** Returns a view of the `rdma_cm_id` struct. */
  fields(): DataView {
    return viewAt(this.handle, rdmaCmId.size);
  }

  private libraryContext(): DataView | undefined {
    const context = readPointer(this.fields(), rdmaCmId.at.verbs);
    return context === 0 ? undefined : viewAt(context, ibvContext.size);
  }
}

/** An `rdma_conn_param`, followed by the private data that it points to. */
function encode(parameters: ConnParam): Uint8Array {
  const { privateData } = parameters;
  const { at, size } = rdmaConnParam;
  const { address, bytes, view } = new Scratch(size + privateData.length);
  bytes.set(privateData, size);
  writePointer(view, at.private_data, address + size);
  view.setUint8(at.private_data_len, privateData.length);
  view.setUint8(at.responder_resources, parameters.readsIn);
  view.setUint8(at.initiator_depth, parameters.readsOut);
  view.setUint8(at.retry_count, parameters.retryCount);
  view.setUint8(at.rnr_retry_count, parameters.rnrRetryCount);
  view.setUint8(at.srq, Number(parameters.usesSharedQueue));
  view.setUint32(at.qp_num, parameters.qpNumber, true);
  return bytes;
}
