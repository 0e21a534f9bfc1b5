/**
 * A UD queue pair's membership of one multicast group. Destroying its rdma_cm id leaves the group.
 */
import { CmEventType } from '../../ffi/rdma/rdmacm.js';
import { datagramVerbs } from '../../ffi/rdma/verbs-datagrams.js';
import { ibvAhAttr } from '../../ffi/rdma/verbs-structs.js';
import { unreachableBecause } from '../../support/connection-end.js';
import { SystemError } from '../../support/system-error.js';
import type { DatagramPeer } from '../datagrams.js';
import type { Outcome } from '../routes.js';
import { boundId } from './binding.js';
import { succeeded } from './calls.js';
import type { CmEvent, CmId } from './cm.js';
import type { Context } from './context.js';
import { peerOf } from './destination.js';

export interface Join {
  /** The address of the `ibv_qp`. */
  readonly queuePair: number;
  /** The local IP address to join from. */
  readonly address: string;
  readonly group: string;
  readonly sendOnly: boolean;
}

export class MulticastMembership {
  private id: CmId | undefined;
  private detach: (() => unknown) | undefined;

  constructor(
    context: Context,
    private readonly join: Join,
    private readonly outcome: Outcome<DatagramPeer>,
  ) {
    this.guard(() => {
      this.id = boundId(context, 'udp', { address: join.address, port: 0 });
      this.id.onEvent = (event) => this.guard(() => this.handle(event));
      this.id.join(join.group, join.sendOnly);
    });
  }

  close(): void {
    this.detach?.();
    this.detach = undefined;
    this.id?.destroy();
  }

  private guard(action: () => void): void {
    try {
      action();
    } catch (cause) {
      this.outcome.failed(unreachableBecause(cause));
    }
  }

  private handle(event: CmEvent): void {
    if (event.type === CmEventType.RDMA_CM_EVENT_MULTICAST_ERROR) {
      throw new SystemError('rdma_join_multicast', event.status);
    }
    if (event.type !== CmEventType.RDMA_CM_EVENT_MULTICAST_JOIN) return;
    const { queuePair, group, sendOnly } = this.join;
    if (!sendOnly) {
      // `path` is an `ibv_ah_attr`, whose first field is the group's GID.
      const gid = event.datagram.path.slice();
      const lid = new DataView(gid.buffer).getUint16(ibvAhAttr.at.dlid, true);
      succeeded('ibv_attach_mcast', datagramVerbs().ibv_attach_mcast(queuePair, gid, lid));
      this.detach = () => datagramVerbs().ibv_detach_mcast(queuePair, gid, lid);
    }
    this.outcome.succeeded(peerOf(group, event));
  }
}
