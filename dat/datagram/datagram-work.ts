import type { DatagramPeer } from '../../provider/datagrams.js';
import type { Endpoint } from '../endpoint/endpoint.js';
import type { WorkQueue } from '../endpoint/work-queue.js';
import { Work, type WritableCompletion } from '../endpoint/work.js';
import type { DatagramEvent } from '../events/events.js';
import type { SharedDestination } from './address-handle.js';
import type { DatagramEndpoint } from './datagram-endpoint.js';

type Writable = { -readonly [Key in keyof DatagramEvent]: DatagramEvent[Key] };

/**
 * `drain` reuses one completion object, which has the wrong shape for a datagram. This maps each
 * such object to the reusable datagram event that is handed out in its place.
 */
const reusedEvents = new WeakMap<WritableCompletion, Writable>();

/** A work queue slot, with the fields that only datagrams need. */
export interface DatagramSlot extends Work {
  /** A send's destination, which the work request holds a reference to until it completes. */
  target?: SharedDestination;
  /** The source of a receive that has completed. */
  sender?: DatagramPeer;
}

/** A work request of a datagram endpoint. */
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
    const { status, transferred: length, cookie, segment } = this;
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

  override describe(completion: WritableCompletion): DatagramEvent {
    const event = reusedEvents.get(completion) ?? this.createReusedEvent(completion);
    completion.cookie = this.cookie;
    event.operation = this.operation as 'send' | 'receive';
    event.status = this.status;
    event.length = this.transferred;
    event.endpoint = this.owner;
    event.segment = this.segment;
    event.sender = this.status === 'flushed' ? undefined : this.sender;
    event.immediate = this.arrival === undefined ? undefined : this.arrivalValue >>> 0;
    return event;
  }

  /**
   * Creates the reusable datagram event for `completion`. The event reads `cookie` from
   * `completion`, where `drain` clears it afterwards so that the cookie can be garbage-collected.
   */
  private createReusedEvent(completion: WritableCompletion): Writable {
    const event = {
      ...this.toEvent(),
      get cookie(): unknown {
        return completion.cookie;
      },
    };
    reusedEvents.set(completion, event);
    return event;
  }
}
