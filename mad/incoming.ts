/** A request from another node. */
import { Umad } from '../ffi/rdma/umad.js';
import { checkInteger } from '../support/arguments.js';
import { DatError } from '../support/errors.js';
import { SystemError } from '../support/system-error.js';
import type { SendReply } from './agents.js';
import { checkData, readFields } from './arguments.js';
import type { Packet } from './driver.js';
import { decodeMad, encodeReply, type Mad, replyMethodOf } from './wire.js';

export interface MadReply {
  /** The MAD status. The default is 0, for success. */
  readonly status?: number;
  /** Up to 232 bytes, to follow the common header; the rest is zero. */
  readonly data?: ArrayBufferView;
}

/** A request from another node. It can be answered at most once, and need not be answered. */
export interface IncomingMad extends Mad {
  /** The sender. `gid` is there if the request had a global route header, as on RoCE. */
  readonly from: { readonly lid: number; readonly gid?: string };
  /** The number of the local port on which the request arrived. */
  readonly port: number;
  /**
   * Sends the reply; to a Trap, that is TrapRepress. Like any datagram it may be lost, and it is
   * dropped if the method is Send, the sender cannot be reached or the service has closed.
   */
  reply(reply?: MadReply): void;
  /** Tells the sender of a Get or a Set that it is not supported. Other methods get no answer. */
  decline(): void;
  /** @internal Like `decline`, with this status. */
  refuse(status: number): void;
}

/** @internal */
export function incomingMad(mad: Mad, packet: Packet, port: number, send: SendReply): IncomingMad {
  let answered = false;

  function reply(answer: MadReply = {}): void {
    answer = readFields('the reply', answer, ['status', 'data']);
    const status = checkInteger('status', answer.status ?? 0, 0, 0xffff);
    const data = checkData(answer.data);
    if (answered) throw new DatError('DAT_INVALID_STATE', 'This request has been answered');
    answered = true;
    const method = replyMethodOf(mad.method);
    if (method === undefined) return;
    try {
      send(encodeReply(packet.bytes, { ...mad, method, status, data }));
    } catch (error) {
      // The reply goes to an address that the sender chose, so a failed send must not throw.
      if (!(error instanceof SystemError)) throw error;
    }
  }

  function refuse(status: number): void {
    const expectsReply = mad.method === Umad.UMAD_METHOD_GET || mad.method === Umad.UMAD_METHOD_SET;
    // The data is decoded again, since the user may have changed or transferred `mad.data`.
    if (expectsReply && !answered) reply({ status, data: decodeMad(packet.bytes)?.data });
    answered = true;
  }

  const { lid, gid } = packet.from;
  const from = { lid, ...(gid !== undefined && { gid }) };
  const decline = (): void => refuse(Umad.UMAD_STATUS_ATTR_NOT_SUPPORTED);
  return { ...mad, from, port, reply, decline, refuse };
}
