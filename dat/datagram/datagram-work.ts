import type { DatagramPeer } from '../../provider/datagrams.js';
import type { Endpoint } from '../endpoint/endpoint.js';
import type { WorkQueue } from '../endpoint/work-queue.js';
import { Work, type WritableCompletion } from '../endpoint/work.js';
import type { DatagramEvent } from '../events/events.js';
import type { SharedDestination } from './address-handle.js';
import type { DatagramEndpoint } from './datagram-endpoint.js';

type Writable = { -readonly [Key in keyof DatagramEvent]: DatagramEvent[Key] };

/** For each completion that a dispatcher lends out, the datagram event that takes its place. */
const standIns = new WeakMap<WritableCompletion, Writable>();

export interface DatagramSlot extends Work {
  /** For a send. */
  target?: SharedDestination;
  /** For a receive that has been filled. */
  sender?: DatagramPeer;
}

/** One slot of a datagram endpoint's queue. */
export class DatagramWork extends Work implements DatagramSlot {
  target: SharedDestination | undefined = undefined;
  sender: DatagramPeer | undefined = undefined;

  constructor(
    queue: WorkQueue,
    id: number,
    private readonly owner: DatagramEndpoint,
  ) {
    super(queue, id, undefined as unknown as Endpoint);
  }

  override pin(change: 1 | -1): void {
    super.pin(change);
    this.target?.use(change);
  }

  override toEvent(): DatagramEvent {
    const { status, length, cookie, segment } = this;
    return {
      type: 'datagram',
      operation: this.operation as 'send' | 'receive',
      status,
      length,
      cookie,
      endpoint: this.owner,
      segment,
      sender: status === 'flushed' ? undefined : this.sender,
      immediate: this.arrival === undefined ? undefined : this.arrivalValue >>> 0,
    };
  }

  override describe(lent: WritableCompletion): DatagramEvent {
    const event = standIns.get(lent) ?? this.standInFor(lent);
    lent.cookie = this.cookie;
    event.operation = this.operation as 'send' | 'receive';
    event.status = this.status;
    event.length = this.length;
    event.endpoint = this.owner;
    event.segment = this.segment;
    event.sender = this.status === 'flushed' ? undefined : this.sender;
    event.immediate = this.arrival === undefined ? undefined : this.arrivalValue >>> 0;
    return event;
  }

  /** The cookie stays in the completion, where the dispatcher lets go of it after the handler. */
  private standInFor(lent: WritableCompletion): Writable {
    const event = {
      ...this.toEvent(),
      get cookie(): unknown {
        return lent.cookie;
      },
    };
    standIns.set(lent, event);
    return event;
  }
}
