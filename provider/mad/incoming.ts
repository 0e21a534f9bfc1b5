/** A request from another node. */
import { SystemError } from '../../ffi/system-error.js';
import { Umad } from '../../ffi/umad.js';
import { checkInteger } from '../arguments.js';
import { DatError } from '../errors.js';
import type { SendReply } from './agents.js';
import { checkData, checkKeys } from './arguments.js';
import type { Packet } from './driver.js';
import { encodeReply, type Mad, replyMethodOf } from './wire.js';

export interface MadReply {
  /** 0, success, by default. */
  readonly status?: number;
  /** Up to 232 bytes, to follow the common header; the rest is zero. */
  readonly data?: ArrayBufferView;
}

/** A request that has arrived. Answer it at most once; leaving it unanswered consumes it. */
export class IncomingMad implements Mad {
  readonly managementClass: number;
  readonly classVersion: number;
  readonly method: number;
  readonly status: number;
  readonly transactionId: bigint;
  readonly attribute: number;
  readonly modifier: number;
  readonly data: Uint8Array;
  /** The sender. `gid` is there if the request had a global route header, as on RoCE. */
  readonly from: { readonly lid: number; readonly gid?: string };
  private answered = false;

  /** @internal */
  constructor(
    private readonly mad: Mad,
    private readonly packet: Packet,
    /** The number of the local port that it came in through. */
    readonly port: number,
    private readonly send: SendReply,
  ) {
    this.managementClass = mad.managementClass;
    this.classVersion = mad.classVersion;
    this.method = mad.method;
    this.status = mad.status;
    this.transactionId = mad.transactionId;
    this.attribute = mad.attribute;
    this.modifier = mad.modifier;
    this.data = mad.data;
    const { lid, gid } = packet.from;
    this.from = { lid, ...(gid !== undefined && { gid }) };
  }

  /**
   * Sends the reply; to a Trap, that is TrapRepress. Like any datagram it may be lost, and it is
   * dropped if the method is Send, the sender cannot be reached or the service has closed.
   */
  reply(reply: MadReply = {}): void {
    checkKeys('the reply', reply, ['status', 'data']);
    const status = checkInteger('status', reply.status ?? 0, 0, 0xffff);
    const data = checkData(reply.data);
    if (this.answered) throw new DatError('DAT_INVALID_STATE', 'This request has been answered');
    this.answered = true;
    const method = replyMethodOf(this.method);
    if (method === undefined) return;
    try {
      this.send(encodeReply(this.packet.bytes, { ...this.mad, method, status, data }));
    } catch (error) {
      // The sender chose the address, and must not be able to end this process with a bad one.
      if (!(error instanceof SystemError)) throw error;
    }
  }

  /** Tells the sender of a Get or a Set that it is not supported. Other methods get no answer. */
  decline(): void {
    this.refuse(Umad.UMAD_STATUS_ATTR_NOT_SUPPORTED);
  }

  /** @internal */
  refuse(status: number): void {
    const awaited = this.method === Umad.UMAD_METHOD_GET || this.method === Umad.UMAD_METHOD_SET;
    if (awaited && !this.answered) this.reply({ status, data: this.data });
    this.answered = true;
  }
}
