/**
 * The 256 bytes of a management datagram, all big-endian. The right-hand column is the layout of
 * `data` in a directed-route SMP.
 *
 *       0  base version, class, class version, method      24  M_Key
 *       4  status, hop pointer, hop count                  32  DrSLID, DrDLID, reserved
 *       8  transaction id                                  64  the attribute
 *      16  attribute id, reserved                         128  initial path
 *      20  attribute modifier                             192  return path
 */
import { Umad, umadHeader, umadSmp } from '../ffi/rdma/umad.js';

/** A management datagram (MAD). */
export interface Mad {
  /** 0x01 and 0x81 manage the subnet, by LID and by directed route; 0x04 is performance. */
  readonly managementClass: number;
  readonly classVersion: number;
  /** 0x01 is Get and 0x02 Set; both are answered by 0x81. */
  readonly method: number;
  /** The status; 0 for success. The direction bit of a directed route is left out. */
  readonly status: number;
  readonly transactionId: bigint;
  readonly attribute: number;
  readonly modifier: number;
  /** The 232 bytes after the common header: the class's own header, then the attribute. */
  readonly data: Uint8Array;
}

const MAD_SIZE = umadSmp.size;
export const DATA_SIZE = MAD_SIZE - umadHeader.size;
/** Where in `data` the attribute starts, in the subnet and performance classes. */
export const ATTRIBUTE_OFFSET = umadSmp.at.data - umadHeader.size;
export const MAX_HOPS = Umad.UMAD_SMP_MAX_HOPS - 1;
/** The permissive LID: the source and destination LID of a route that is directed all the way. */
export const PERMISSIVE_LID = 0xffff;

const { at } = umadHeader;

export const viewOf = (bytes: Uint8Array): DataView =>
  new DataView(bytes.buffer, bytes.byteOffset, bytes.byteLength);

export const hex = (value: number | bigint, digits: number): string =>
  `0x${value.toString(16).padStart(digits, '0')}`;

export const isDirected = (managementClass: number): boolean =>
  managementClass === Umad.UMAD_CLASS_SUBN_DIRECTED_ROUTE;

export const isSubnetClass = (managementClass: number): boolean =>
  managementClass === Umad.UMAD_CLASS_SUBN_LID_ROUTED || isDirected(managementClass);

export const isReply = (method: number): boolean =>
  method >= Umad.UMAD_METHOD_RESP_MASK || method === Umad.UMAD_METHOD_TRAP_REPRESS;

/** Returns the method of the reply to a request, or `undefined` for Send, which has none. */
export function replyMethodOf(method: number): number | undefined {
  if (method === Umad.UMAD_METHOD_SEND) return undefined;
  if (method === Umad.UMAD_METHOD_TRAP) return Umad.UMAD_METHOD_TRAP_REPRESS;
  if (method === Umad.UMAD_METHOD_SET) return Umad.UMAD_METHOD_GET_RESP;
  return method | Umad.UMAD_METHOD_RESP_MASK;
}

/**
 * Encodes a MAD. With a `path`, the directed-route fields overwrite whatever `data` holds at their
 * offsets.
 */
export function encodeMad(mad: Mad, path?: readonly number[]): Uint8Array {
  const bytes = new Uint8Array(MAD_SIZE);
  const view = viewOf(bytes);
  view.setUint8(at.base_version, Umad.UMAD_BASE_VERSION);
  view.setUint8(at.mgmt_class, mad.managementClass);
  view.setUint8(at.class_version, mad.classVersion);
  view.setUint8(at.method, mad.method);
  view.setUint16(at.status, mad.status);
  view.setBigUint64(at.tid, mad.transactionId);
  view.setUint16(at.attr_id, mad.attribute);
  view.setUint32(at.attr_mod, mad.modifier);
  bytes.set(mad.data, umadHeader.size);
  if (path !== undefined) {
    view.setUint8(umadSmp.at.hop_cnt, path.length);
    view.setUint16(umadSmp.at.dr_slid, PERMISSIVE_LID);
    view.setUint16(umadSmp.at.dr_dlid, PERMISSIVE_LID);
    bytes.fill(0, umadSmp.at.initial_path).set(path, umadSmp.at.initial_path + 1);
  }
  return bytes;
}

/** Encodes a reply. A directed-route one gets the direction bit, and the route of `request`. */
export function encodeReply(request: Uint8Array, reply: Mad): Uint8Array {
  if (!isDirected(reply.managementClass)) return encodeMad(reply);
  const bytes = encodeMad({ ...reply, status: reply.status | Umad.UMAD_SMP_DIRECTION });
  const keep = (start: number, end: number): void => bytes.set(request.subarray(start, end), start);
  keep(umadSmp.at.hop_ptr, at.tid);
  keep(umadSmp.at.dr_slid, umadSmp.at.reserved);
  keep(umadSmp.at.initial_path, MAD_SIZE);
  return bytes;
}

/**
 * Decodes a copy of `bytes`, or returns `undefined` if they are not a MAD. A short MAD is padded
 * with zeros, since the kernel hands back only the header of a request that got no reply.
 */
export function decodeMad(bytes: Uint8Array): Mad | undefined {
  if (bytes.length < umadHeader.size || bytes.length > MAD_SIZE) return undefined;
  const view = viewOf(bytes);
  if (view.getUint8(at.base_version) !== Umad.UMAD_BASE_VERSION) return undefined;
  const managementClass = view.getUint8(at.mgmt_class);
  const direction = isDirected(managementClass) ? Umad.UMAD_SMP_DIRECTION : 0;
  const data = new Uint8Array(DATA_SIZE);
  data.set(bytes.subarray(umadHeader.size));
  return {
    managementClass,
    classVersion: view.getUint8(at.class_version),
    method: view.getUint8(at.method),
    status: view.getUint16(at.status) & ~direction,
    transactionId: view.getBigUint64(at.tid),
    attribute: view.getUint16(at.attr_id),
    modifier: view.getUint32(at.attr_mod),
    data,
  };
}
