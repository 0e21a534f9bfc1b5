/**
 * Decides which completion queues get polled. A queue is hot, and polled on every turn, after a
 * post or an event; otherwise it is armed and costs nothing until the device signals it.
 */
import { Scratch, viewAt } from '../../ffi/memory/memory.js';
import { ibvCompChannel } from '../../ffi/rdma/verbs-structs.js';
import { verbs } from '../../ffi/rdma/verbs.js';
import { created } from './calls.js';
import type { DescriptorReader } from './event-descriptors.js';
import type { NativeCompletionQueue } from './native-completion-queue.js';

/** Polling this many queues in vain is cheaper than taking an interrupt for one of them. */
const ALWAYS_POLLED = 8;
/** Beyond that, a queue cools after so many empty polls. */
const MAX_IDLE_POLLS = 256;

export class CompletionChannel implements DescriptorReader {
  readonly handle: number;
  readonly descriptor: number;
  /** Each queue's `cq_context` is its key here. */
  private readonly queues = new Map<number, NativeCompletionQueue>();
  private lastKey = 0;
  /** Only the first `polledCount` count: shrinking an array would make it allocate when it regrows. */
  private readonly polled: (NativeCompletionQueue | undefined)[] = [];
  private polledCount = 0;
  private readonly event = new Scratch(16);
  private readonly eventWords = new Uint32Array(this.event.bytes.buffer);

  constructor(
    context: number,
    private readonly wake: () => void,
  ) {
    const create = verbs().ibv_create_comp_channel;
    this.handle = created('completion-channel', 'ibv_create_comp_channel', create(context));
    this.descriptor = viewAt(this.handle, ibvCompChannel.size).getInt32(ibvCompChannel.at.fd, true);
  }

  get idle(): boolean {
    return this.polledCount === 0;
  }

  /** Returns the queue's key. */
  add(queue: NativeCompletionQueue): number {
    this.queues.set(++this.lastKey, queue);
    return this.lastKey;
  }

  remove(key: number): void {
    const index = this.polled.indexOf(this.queues.get(key));
    if (index >= 0 && index < this.polledCount) this.stopPolling(index);
    this.queues.delete(key);
  }

  startPolling(queue: NativeCompletionQueue): void {
    queue.isPolled = true;
    queue.idlePolls = 0;
    this.polled[this.polledCount++] = queue;
    this.wake();
  }

  progress(): boolean {
    let found = false;
    for (let index = this.polledCount - 1; index >= 0; index--) {
      const queue = this.polled[index] as NativeCompletionQueue;
      if (queue.drain()) {
        queue.idlePolls = 0;
        found = true;
      } else if (this.polledCount > ALWAYS_POLLED && ++queue.idlePolls > MAX_IDLE_POLLS) {
        found = this.armAndStopPolling(index) || found;
      }
    }
    return found;
  }

  arm(): boolean {
    let found = false;
    for (let index = this.polledCount - 1; index >= 0; index--)
      found = this.armAndStopPolling(index) || found;
    return found;
  }

  read(): void {
    const { ibv_get_cq_event, ibv_ack_cq_events } = verbs();
    const { address } = this.event;
    const words = this.eventWords;
    // Each queue has one event at most, so with a single queue no call is spent on finding none.
    for (let left = Math.max(this.queues.size, 1); left > 0; left--) {
      if (ibv_get_cq_event(this.handle, address, address + 8) !== 0) return;
      ibv_ack_cq_events(words[0] + words[1] * 2 ** 32, 1);
      this.queues.get(words[2])?.onCqEvent();
    }
  }

  /** Arming tells only of later completions, so a last look follows. Says if that found any. */
  private armAndStopPolling(index: number): boolean {
    const queue = this.polled[index] as NativeCompletionQueue;
    queue.arm();
    if (queue.drain()) return true;
    this.stopPolling(index);
    return false;
  }

  private stopPolling(index: number): void {
    (this.polled[index] as NativeCompletionQueue).isPolled = false;
    this.polled[index] = this.polled[--this.polledCount];
    this.polled[this.polledCount] = undefined;
  }
}
