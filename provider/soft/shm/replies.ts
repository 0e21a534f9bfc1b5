import { type ReplySource, SlotState, type WorkRing } from '../../work-ring.js';
import type { SoftRegistration } from '../registration.js';
import type { RequestQueue } from '../request-queue.js';
import type { ConnectionMemory } from './connection-memory.js';
import { Control, Slot } from './format.js';
import type { RingOwner } from './message-ring.js';
import { acquire, publish, spinUntil } from './ordering.js';
import { POLLS_FOR_REPLY, type RingReader, type RingWriter } from './ring.js';

/** How many loads `awaitReply` makes: about one round trip between cores that share a cache. */
const SPIN_POLLS = 256;
/** How much one such spin takes off the outgoing ring's `pollsToSkip`. */
const SPIN_WEIGHT = 3;

/**
 * Awaits the reply to a connection's only request. An ordinary poll spends most of its time away from
 * the ring, and prepares for batches. This does its checks first, and then spins on the ticket.
 */
export class ShmReplies implements ReplySource {
  private readonly incoming: RingReader;
  private readonly outgoing: RingWriter;
  private readonly words: Int32Array;
  private readonly takenWord: number;
  private readonly asleepWord: number;

  constructor(
    readonly requests: WorkRing,
    readonly receives: WorkRing,
    private readonly requestQueue: RequestQueue,
    shared: ConnectionMemory,
    private readonly owner: RingOwner & { mustRecheckAsleep: boolean },
  ) {
    this.incoming = shared.requestsIn;
    this.outgoing = shared.requestsOut;
    this.words = shared.words;
    this.takenWord = shared.requestsIn.layout.taken;
    this.asleepWord = shared.peerControl + Control.asleep;
  }

  /** Whether one request is in flight, the peer answered the last, and a receive is posted. */
  get isDue(): boolean {
    const { requests, outgoing } = this;
    if (outgoing.pollsToSkip < SPIN_WEIGHT) return false;
    if (((requests.posted - requests.completed) | 0) !== 1) return false;
    if (requests.oldest.state !== SlotState.started) return false;
    const { state, contiguous } = this.receives.waiting;
    return state === SlotState.posted && contiguous > 0;
  }

  awaitReply(): boolean {
    const { words, incoming, outgoing, receives, owner } = this;
    const { sent } = outgoing;
    const receive = receives.waiting;
    const { offset, registration } = receive.firstSpan;
    const sink = registration as SoftRegistration;
    const slot = incoming.slotAt(0);
    const ticket = (incoming.taken + 1) | 0;
    outgoing.pollsToSkip -= SPIN_WEIGHT;
    if (sink.bytes.length === 0 || incoming.isReadyAt(1)) return false;
    if (!spinUntil(words, slot + Slot.ticket, ticket, SPIN_POLLS)) return false;

    if (words[(slot + Slot.acknowledged) | 0] !== sent) return false;
    const length = incoming.copySend(slot, 0, sink, offset, receive.contiguous);
    if (length === 0) return false;
    // V8 inlines no call that follows a spin which often misses, so the rings' methods are written out.
    receive.transferred = length;
    receives.waiting = receive.next;
    incoming.taken = incoming.acknowledged = ticket;
    outgoing.taken = this.requestQueue.placedTicket = sent;
    outgoing.pollsToSkip = POLLS_FOR_REPLY;
    publish(words, this.takenWord, ticket);
    // As in `ringWithoutFence`, the next poll repeats this check after a fence. The next `awaitReply`
    // need not: a reply shows that the peer is awake, and a miss is followed by a poll.
    owner.mustRecheckAsleep = true;
    if (acquire(words, this.asleepWord) !== 0) owner.ringWithoutFence();
    return true;
  }
}
