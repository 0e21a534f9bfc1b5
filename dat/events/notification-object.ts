import type { AsyncResource } from 'node:async_hooks';
import type { Observable } from 'rxjs';
import { EventFlag } from '../../ffi/libc/event-flag.js';
import { engine } from '../../runtime/engine.js';
import { LoopRef } from '../../runtime/loop-ref.js';
import { absorb } from '../../runtime/peer-errors.js';
import { checkWaitOnly, Pending, rejection, type WaitOptions } from '../../runtime/pending.js';
import { QueueStream } from '../../runtime/queue-stream.js';
import { captureContext } from '../../runtime/streams.js';
import { Timer } from '../../runtime/timers.js';
import { warnOfUnhandled } from '../../runtime/unhandled.js';
import { invalidParameter, invalidState } from '../../support/arguments.js';
import { attempt, DatError } from '../../support/errors.js';
import { Fifo } from '../../support/fifo.js';
import { WaitQueue } from '../../support/wait-queue.js';
import type { InterfaceAdapter } from '../adapter/interface-adapter.js';
import { AdapterResource } from '../adapter/resource.js';
import type { EventDispatcher } from './event-dispatcher.js';
import type { DatEvent } from './events.js';

/** Called with a dispatcher that new events have reached. */
export type NotificationAgent = (dispatcher: EventDispatcher) => void;

export interface NotificationObjectOptions {
  readonly agent?: NotificationAgent;
}

/**
 * One place to hear of events on many dispatchers: DAT's CNO. Dispatchers take turns, and only
 * those that have events cost anything.
 */
export class NotificationObject extends AdapterResource {
  /** The events of all its dispatchers, one from each in turn. */
  readonly events$: Observable<DatEvent>;

  private readonly attached = new Set<EventDispatcher>();
  /** Dispatchers that had events when they were last looked at. */
  private readonly ready = new Fifo<EventDispatcher>();
  private readonly waiters = new WaitQueue<Pending<EventDispatcher>>();
  private readonly loopRef = new LoopRef(this.adapter.loopRef);
  private readonly stream: QueueStream<DatEvent>;
  private readonly forAgent = new Set<EventDispatcher>();
  private currentAgent: NotificationAgent | undefined = undefined;
  private agentContext: AsyncResource | undefined = undefined;
  private flag: EventFlag | undefined = undefined;
  private latest: EventDispatcher | undefined = undefined;

  /** @internal */
  constructor(adapter: InterfaceAdapter, options: NotificationObjectOptions) {
    super('notification-object', adapter);
    this.stream = new QueueStream(
      {
        next: () => this.rotate()?.take(),
        isEmpty: () => this.ready.length === 0,
        readersChanged: () => this.attached.forEach((dispatcher) => dispatcher.recount()),
      },
      this.loopRef,
    );
    this.events$ = this.stream.observable;
    this.agent = options.agent;
    this.announce();
  }

  /** The next dispatcher that has events, if any has. It makes progress by itself. */
  poll(): EventDispatcher | undefined {
    this.checkOpen();
    if (this.subscribed) {
      throw invalidState('The events go to a subscriber; unsubscribe before waiting or polling');
    }
    this.adapter.turnDevice();
    return this.rotate();
  }

  /** Resolves with a dispatcher that has events, and leaves them for you to take. */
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

  /** Called once for each dispatcher after each run of arrivals, until it is set to `undefined`. */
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
    if (agent !== undefined) this.attached.forEach((dispatcher) => dispatcher.recount());
  }

  /**
   * A file descriptor for native code or another thread to poll. It turns readable when this
   * thread's engine finds events, and stays so until `poll()` returns `undefined`.
   */
  get descriptor(): number {
    this.checkOpen();
    if (this.flag === undefined) {
      this.flag = attempt('make a descriptor', () => new EventFlag());
      if (this.ready.length > 0) this.flag.raise();
    }
    return this.flag.descriptor;
  }

  /** Undoes `unref()`. */
  ref(): this {
    this.loopRef.ref();
    return this;
  }

  /** Lets the process end despite subscribers and an agent. A pending `wait` still keeps it alive. */
  unref(): this {
    this.loopRef.unref();
    return this;
  }

  /** The dispatcher that notified it last. */
  get lastTriggered(): EventDispatcher | undefined {
    return this.latest;
  }

  /** @internal */
  get subscribed(): boolean {
    return this.stream.hasReader;
  }

  /** @internal */
  add(dispatcher: EventDispatcher): void {
    this.attached.add(dispatcher);
  }

  /** @internal */
  remove(dispatcher: EventDispatcher): void {
    this.attached.delete(dispatcher);
    this.forAgent.delete(dispatcher);
    if (dispatcher.listed) this.ready.remove(dispatcher);
    dispatcher.listed = false;
  }

  /** @internal The dispatcher has closed; the events that it still has can yet be handed out. */
  retire(dispatcher: EventDispatcher): void {
    this.attached.delete(dispatcher);
    if (this.attached.size === 0) this.abortWaits('The last dispatcher was closed during the wait');
  }

  /** @internal */
  trigger(dispatcher: EventDispatcher): void {
    this.latest = dispatcher;
    if (!dispatcher.listed) {
      dispatcher.listed = true;
      this.ready.push(dispatcher);
      if (this.ready.length === 1) this.flag?.raise();
    }
    if (this.waiters.length > 0) this.waiters.shift().resolve(dispatcher);
    this.stream.signal();
    if (this.currentAgent === undefined) return;
    if (this.forAgent.size === 0) engine.schedule(this.agentCaller);
    this.forAgent.add(dispatcher);
  }

  /** Finds the dispatcher whose turn it is, and sends it to the back. */
  private rotate(): EventDispatcher | undefined {
    while (this.ready.length > 0) {
      const dispatcher = this.ready.shift();
      if (dispatcher.wantsAttention) {
        this.ready.push(dispatcher);
        return dispatcher;
      }
      dispatcher.listed = false;
    }
    this.flag?.lower();
    return undefined;
  }

  private readonly agentCaller = {
    dispatch: (): void => {
      const due = [...this.forAgent];
      this.forAgent.clear();
      for (const dispatcher of due) {
        try {
          if (!dispatcher.wantsAttention) continue;
          this.agentContext?.runInAsyncScope(() => this.currentAgent?.(dispatcher));
        } catch (error) {
          if (absorb(error)) continue;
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
    return this.attached.size > 0 ? 'a dispatcher; detach or close that first' : undefined;
  }

  /** @internal */
  protected override release(): void {
    this.abortWaits('The notification object was closed during the wait');
    this.agent = undefined;
    this.flag?.close();
    this.flag = undefined;
    this.stream.end();
    super.release();
  }
}
