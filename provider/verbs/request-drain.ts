/** How an InfiniBand or RoCE connection ends after the peer's disconnect, under either manager. */
import type { Alarm, Alarms } from '../../runtime/alarms.js';
import { now } from '../../runtime/timers.js';
import {
  type Connection,
  type ConnectionOwner,
  PEER_DISCONNECTED,
  SILENT_FAILURE,
} from './manager.js';
import type { NativeQueuePair } from './native-queue-pair.js';

/**
 * A disconnect travels apart from the data, on TCP or on QP1, and can overtake it. So our requests
 * get this long for an ACK or a NAK that is already on its way, before they are flushed.
 */
const DRAIN_TIMEOUT_MS = 100;
const POLL_INTERVAL_MS = 1;

/** The connection must `cancel` it when it aborts. */
export class RequestDrain implements Alarm {
  private readonly deadline = now() + DRAIN_TIMEOUT_MS;
  private alarm: Alarm | undefined;
  private isCancelled = false;

  constructor(
    private readonly connection: Connection,
    private readonly queuePair: Pick<NativeQueuePair, 'failed'>,
    private readonly owner: ConnectionOwner,
    private readonly alarms: Pick<Alarms, 'after'>,
  ) {}

  /** Ends the connection, or sets an alarm to poll again. */
  poll(): void {
    // A peer also disconnects after an error. If our side saw that error, it ends the connection.
    this.owner.pollDevice();
    if (this.isCancelled) return;
    if (this.owner.hasRequests() && now() < this.deadline) {
      this.alarm = this.alarms.after(POLL_INTERVAL_MS, () => this.poll());
      return;
    }
    const { failed } = this.queuePair;
    this.connection.abort();
    // A request that has failed since the last poll ends the connection first, as broken.
    this.owner.pollDevice();
    this.owner.ended(failed ? { reason: 'broken', detail: SILENT_FAILURE } : PEER_DISCONNECTED);
  }

  cancel(): void {
    this.isCancelled = true;
    this.alarm?.cancel();
  }
}
