import { captureContext } from '../../runtime/streams.js';
import { WaitQueue } from '../../support/wait-queue.js';

interface Runnable {
  run(): void;
}

/** Runs at most `concurrency` of a server's handlers at once, and the others in order of arrival. */
export class CallQueue {
  private readonly waiting = new WaitQueue<Runnable>();
  /** A queued handler must not inherit the async context of the one that it follows. */
  private readonly context = captureContext();
  private running = 0;
  private isStarting = false;

  constructor(private readonly concurrency: number) {}

  add(call: Runnable): void {
    if (this.running === this.concurrency || this.waiting.length > 0) {
      this.waiting.push(call);
      return;
    }
    this.running++;
    call.run();
  }

  remove(call: Runnable): void {
    this.waiting.remove(call);
  }

  onSettled(): void {
    this.running--;
    if (this.waiting.length > 0 && !this.isStarting)
      this.context.runInAsyncScope(this.startWaiting);
  }

  /** A handler that does not wait settles inside its `run`, so this is a loop and not a recursion. */
  private readonly startWaiting = (): void => {
    this.isStarting = true;
    while (this.waiting.length > 0 && this.running < this.concurrency) {
      this.running++;
      this.waiting.shift().run();
    }
    this.isStarting = false;
  };
}
