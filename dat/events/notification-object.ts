import type { AsyncResource } from 'node:async_hooks';
import type { Observable } from 'rxjs';
import { EventFlag } from '../../ffi/libc/event-flag.js';
import { engine } from '../../runtime/engine.js';
import { LoopRef } from '../../runtime/loop-ref.js';
import { handlePeerError } from '../../runtime/peer-errors.js';
import { checkWaitOnly, Pending, rejection, type WaitOptions } from '../../runtime/pending.js';
import { QueueStream } from '../../runtime/queue-stream.js';
import { captureContext } from '../../runtime/streams.js';
import { Timer } from '../../runtime/timers.js';
import { warnOfUnhandled } from '../../runtime/unhandled.js';
import { invalidParameter, invalidState } from '../../support/arguments.js';
import { attempt, DatError } from '../../support/errors.js';
import { LinkedList, type ListItem } from '../../support/linked-list.js';
import { WaitQueue } from '../../support/wait-queue.js';
import type { InterfaceAdapter } from '../adapter/interface-adapter.js';
import { AdapterResource } from '../adapter/resource.js';
import type { EventDispatcher } from './event-dispatcher.js';
import type { DatEvent } from './events.js';

/** Called with a dispatcher that has new events: DAT's OS wait proxy agent. */
export type NotificationAgent = (dispatcher: EventDispatcher) => void;

export interface NotificationObjectOptions {
  readonly agent?: NotificationAgent;
}

/** @internal A dispatcher's place in its notification object's ready list. */
export interface ReadyLink extends ListItem<ReadyLink> {
  readonly dispatcher: EventDispatcher;
}

/**
 * Waits for events on many dispatchers at once: DAT's CNO, a verbs completion channel
 * (`ibv_comp_channel`). Dispatchers are served round-robin, and idle ones cost nothing. `close()`
 * is `dat_cno_free` or `ibv_destroy_comp_channel`.
 */
export class NotificationObject extends AdapterResource {
  /** The events of all its dispatchers, one from each in turn. */
  readonly events$: Observable<DatEvent>;

  private readonly dispatchers = new Set<EventDispatcher>();
  /** Dispatchers that may have events. `nextReady` removes those that are empty. */
  private readonly readyList = new LinkedList<ReadyLink>();
  private readonly waiters = new WaitQueue<Pending<EventDispatcher>>();
  private readonly loopRef = new LoopRef(this.adapter.loopRef);
  private readonly stream: QueueStream<DatEvent>;
  /** The dispatchers for which a call of the agent is scheduled. */
  private readonly agentBacklog = new Set<EventDispatcher>();
  private currentAgent: NotificationAgent | undefined = undefined;
  private agentContext: AsyncResource | undefined = undefined;
  /** The eventfd behind `descriptor`, created on first use. */
  private eventFlag: EventFlag | undefined = undefined;
  private lastTriggeredDispatcher: EventDispatcher | undefined = undefined;

  /** @internal */
  constructor(adapter: InterfaceAdapter, options: NotificationObjectOptions) {
    super('notification-object', adapter);
    this.stream = new QueueStream(
      {
        next: () => this.nextReady()?.take(),
        isEmpty: () => this.readyList.first === undefined,
        readersChanged: () =>
          this.dispatchers.forEach((dispatcher) => dispatcher.consumersChanged()),
      },
      this.loopRef,
    );
    this.events$ = this.stream.observable;
    this.agent = options.agent;
    this.finishOpening();
  }

  /**
   * Returns the next dispatcher that has events, if any: a non-blocking `ibv_get_cq_event`. It
   * polls the device itself, so it needs no event loop.
   */
  poll(): EventDispatcher | undefined {
    this.checkOpen();
    if (this.hasSubscriber) {
      throw invalidState('The events go to a subscriber; unsubscribe before waiting or polling');
    }
    this.adapter.pollDevice();
    return this.nextReady();
  }

  /**
   * Resolves with a dispatcher that has events, and leaves them for you to take: `dat_cno_wait`,
   * `ibv_get_cq_event`. There is nothing to arm or to acknowledge.
   */
  wait(options: WaitOptions = {}): Promise<EventDispatcher> {
    let dispatcher;
    try {
      options = checkWaitOnly('wait', options);
      dispatcher = this.poll();
    } catch (error) {
      return rejection(error);
    }
    const pending = new Pending<EventDispatcher>(true, options.timeout !== undefined);
    if (dispatcher !== undefined) pending.resolve(dispatcher);
    else {
      this.waiters.push(pending);
      pending.limit('The wait', options, (error) => {
        this.waiters.remove(pending);
        pending.rejectExpired(error, warnOfUnhandled);
      });
    }
    return pending.promise;
  }

  /**
   * A callback for new events: `dat_cno_modify_agent`. After each batch of events it is called once
   * for each dispatcher that has any. It keeps the process alive until this property is set to
   * `undefined`.
   */
  get agent(): NotificationAgent | undefined {
    return this.currentAgent;
  }

  set agent(agent: NotificationAgent | undefined) {
    if (agent !== undefined) {
      this.checkOpen();
      if (typeof agent !== 'function') throw invalidParameter('agent', 'a function', agent);
      this.loopRef.hold();
    }
    if (this.currentAgent !== undefined) this.loopRef.release();
    this.currentAgent = agent;
    this.agentContext = agent && captureContext();
    if (agent !== undefined) {
      this.dispatchers.forEach((dispatcher) => dispatcher.consumersChanged());
    }
  }

  /**
   * A file descriptor for native code or another thread to poll: `dat_cno_fd_create`, the `fd` of
   * an `ibv_comp_channel`. It becomes readable when this thread's progress engine finds events, and
   * stays so until `poll()` returns `undefined`.
   */
  get descriptor(): number {
    this.checkOpen();
    if (this.eventFlag === undefined) {
      this.eventFlag = attempt('make a descriptor', () => new EventFlag());
      if (this.readyList.first !== undefined) this.eventFlag.raise();
    }
    return this.eventFlag.descriptor;
  }

  /** Undoes `unref()`. */
  ref(): this {
    this.loopRef.ref();
    return this;
  }

  /**
   * Lets the process end despite subscribers and an agent. A pending `wait` still keeps the process
   * alive.
   */
  unref(): this {
    this.loopRef.unref();
    return this;
  }

  /** The dispatcher that most recently reported events to this object: `dat_cno_trigger`. */
  get lastTriggered(): EventDispatcher | undefined {
    return this.lastTriggeredDispatcher;
  }

  /** @internal */
  get hasSubscriber(): boolean {
    return this.stream.hasReader;
  }

  /** @internal */
  add(dispatcher: EventDispatcher): void {
    this.dispatchers.add(dispatcher);
  }

  /** @internal */
  remove(dispatcher: EventDispatcher): void {
    this.dispatchers.delete(dispatcher);
    this.agentBacklog.delete(dispatcher);
    if (this.readyList.has(dispatcher.readyLink)) this.readyList.remove(dispatcher.readyLink);
  }

  /**
   * @internal Forgets a dispatcher that has closed. Unlike `remove`, this leaves it in the ready
   * list, so that its queued events can still be taken.
   */
  dispatcherClosed(dispatcher: EventDispatcher): void {
    this.dispatchers.delete(dispatcher);
    if (this.dispatchers.size === 0) {
      this.abortWaits('The last dispatcher was closed during the wait');
    }
  }

  /**
   * @internal Called by a dispatcher that has events. Wakes the oldest wait, the stream and the
   * agent.
   */
  trigger(dispatcher: EventDispatcher): void {
    this.lastTriggeredDispatcher = dispatcher;
    if (!this.readyList.has(dispatcher.readyLink)) {
      if (this.readyList.first === undefined) this.eventFlag?.raise();
      this.readyList.push(dispatcher.readyLink);
    }
    if (this.waiters.length > 0) this.waiters.shift().resolve(dispatcher);
    this.stream.signal();
    if (this.currentAgent === undefined) return;
    if (this.agentBacklog.size === 0) engine.schedule(this.agentDispatch);
    this.agentBacklog.add(dispatcher);
  }

  /**
   * Returns the first dispatcher of the ready list that still has events, and moves it to the back.
   */
  private nextReady(): EventDispatcher | undefined {
    for (let link; (link = this.readyList.shift()) !== undefined;) {
      if (!link.dispatcher.isReadyForCno) continue;
      this.readyList.push(link);
      return link.dispatcher;
    }
    this.eventFlag?.lower();
    return undefined;
  }

  private readonly agentDispatch = {
    dispatch: (): void => {
      const due = [...this.agentBacklog];
      this.agentBacklog.clear();
      for (const dispatcher of due) {
        try {
          if (!dispatcher.isReadyForCno) continue;
          this.agentContext?.runInAsyncScope(() => this.currentAgent?.(dispatcher));
        } catch (error) {
          if (handlePeerError(error)) continue;
          // Thrown from a timer, as an uncaught exception, so that the engine's turn can finish.
          Timer.after(0, () => {
            throw error;
          });
        }
      }
    },
  };

  private abortWaits(message: string): void {
    while (this.waiters.length > 0) {
      this.waiters.shift().rejectHandled(new DatError('DAT_ABORT', message));
    }
  }

  /** @internal */
  protected override usedBy(): string | undefined {
    return this.dispatchers.size > 0 ? 'a dispatcher; detach or close that first' : undefined;
  }

  /** @internal */
  protected override release(): void {
    this.abortWaits('The notification object was closed during the wait');
    this.agent = undefined;
    this.eventFlag?.close();
    this.eventFlag = undefined;
    this.stream.end();
    super.release();
  }
}
