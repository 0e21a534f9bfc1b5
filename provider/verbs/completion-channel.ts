/**
 * The device's `ibv_comp_channel`, and the list of CQs to poll. A CQ on the list is polled on every
 * turn of the engine. Any other is armed, and costs nothing until its event arrives.
 *
 *              a post, or its CQ event
 *     armed ------------------------------> polled
 *           <------------------------------
 *             the engine sleeps, or the CQ idles on a long list
 */
import { Scratch, viewAt } from '../../ffi/memory/memory.js';
import { ibvCompChannel } from '../../ffi/rdma/verbs-structs.js';
import { verbs } from '../../ffi/rdma/verbs.js';
import { created } from './calls.js';
import type { DescriptorReader } from './event-descriptors.js';
import type { NativeCompletionQueue } from './native-completion-queue.js';

/**
 * Up to this many CQs stay on the list while idle: their empty polls cost less than one interrupt.
 */
const ALWAYS_POLLED = 8;
/** On a longer list, a CQ is armed and taken off after this many empty polls in a row. */
const MAX_IDLE_POLLS = 256;

export class CompletionChannel implements DescriptorReader {
  readonly handle: number;
  readonly descriptor: number;
  /** All the CQs on this channel, keyed by `cq_context`. */
  private readonly queues = new Map<number, NativeCompletionQueue>();
  private lastKey = 0;
  /**
   * The CQs to poll, in the first `polledCount` entries. The array never shrinks, since growing it
   * again would allocate.
   */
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

  /** Registers a CQ, and returns the `cq_context` to create it with. */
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
    queue.isIdle = false;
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
    // A CQ has at most one event pending, so stopping after one for each CQ can save the last
    // `ibv_get_cq_event`, which would find none.
    for (let left = Math.max(this.queues.size, 1); left > 0; left--) {
      if (ibv_get_cq_event(this.handle, address, address + 8) !== 0) return;
      ibv_ack_cq_events(words[0] + words[1] * 2 ** 32, 1);
      this.queues.get(words[2])?.onCqEvent();
    }
  }

  /**
   * Arms a CQ and takes it off the list. `ibv_req_notify_cq` covers only later completions, so one
   * more poll follows. Returns whether that poll found any, in which case the CQ stays on the list.
   */
  private armAndStopPolling(index: number): boolean {
    const queue = this.polled[index] as NativeCompletionQueue;
    queue.arm();
    if (queue.drain()) return true;
    this.stopPolling(index);
    return false;
  }

  private stopPolling(index: number): void {
    (this.polled[index] as NativeCompletionQueue).isIdle = true;
    this.polled[index] = this.polled[--this.polledCount];
    this.polled[this.polledCount] = undefined;
  }
}
