/** `ref()` and `unref()`: which objects keep the process alive. */
import { Observable } from 'rxjs';
import { engine } from './engine.js';

/** Set by `withoutRef` for the one subscription that is being made. */
let isNextSubscriberUnreferenced = false;

/**
 * Counts an object's holds: its reasons to keep the process alive, such as a subscriber or a
 * listening port. Holds pass from parent to parent up to the engine, and stop at an object on which
 * `unref()` has been called:
 *
 *     engine <- adapter <- dispatcher <- subscribers
 *            <- socket  <- bound port
 *            <- pending promises, which `unref()` never affects
 */
export class LoopRef {
  private holds = 0;
  private isReferenced = true;

  constructor(private readonly parent: Pick<LoopRef, 'hold' | 'release'> = engine) {}

  hold(): void {
    if (this.holds++ === 0 && this.isReferenced) this.parent.hold();
  }

  release(): void {
    if (--this.holds === 0 && this.isReferenced) this.parent.release();
  }

  /**
   * Takes a hold for a new subscription, unless that is made through `withoutRef`. Returns the
   * function that releases the hold.
   */
  holdForSubscriber(): () => void {
    if (isNextSubscriberUnreferenced) {
      isNextSubscriberUnreferenced = false;
      return () => undefined;
    }
    this.hold();
    return () => this.release();
  }

  ref(): void {
    if (!this.isReferenced && this.holds > 0) this.parent.hold();
    this.isReferenced = true;
  }

  unref(): void {
    if (this.isReferenced && this.holds > 0) this.parent.release();
    this.isReferenced = false;
  }
}

/**
 * An operator that stops one subscription from keeping the process alive. A protocol uses it on an
 * object that the application also has, where `unref()` would affect the application's
 * subscriptions too.
 */
export function withoutRef<T>(source: Observable<T>): Observable<T> {
  return new Observable((subscriber) => {
    isNextSubscriberUnreferenced = true;
    try {
      return source.subscribe(subscriber);
    } finally {
      isNextSubscriberUnreferenced = false;
    }
  });
}
