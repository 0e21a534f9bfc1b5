/**
 * Coroutines that the engine resumes. The continuation of an `async` function is a microtask, and
 * so never runs while the application loops on `progress()`. A coroutine does.
 */
import { noop } from 'rxjs';
import type { DatError } from '../support/errors.js';
import { type Dispatchable, engine } from './engine.js';
import { Pending } from './pending.js';

/**
 * `yield pending` waits like `await`, and throws if the `Pending` is rejected. Its value is then
 * `pending.result`. `yield undefined` does not wait. Call another coroutine with `yield*`.
 */
export type Coroutine<T> = Generator<Waitable | undefined, T, void>;

/** A `Pending` with any type of result. */
export type Waitable = Pick<Pending<unknown>, 'isSettled' | 'rejection' | 'observe'>;

/** Runs a coroutine until it returns, or yields what has not been fulfilled yet. */
export function advance<T>(
  coroutine: Coroutine<T>,
  settled?: Waitable,
): IteratorResult<Waitable, T> {
  for (;;) {
    const rejection = settled?.rejection;
    const step = rejection === undefined ? coroutine.next() : coroutine.throw(rejection.error);
    if (step.done === true) return step;
    settled = step.value;
    if (settled === undefined) continue;
    if (!settled.isSettled) return step as IteratorYieldResult<Waitable>;
    settled.observe(noop);
  }
}

class Suspended<T> implements Dispatchable {
  private readonly wake = (): void => engine.scheduleContinuation(this);

  constructor(
    private readonly coroutine: Coroutine<T>,
    private awaited: Waitable,
    private readonly onReturn: (result: T) => void,
    private readonly onThrow: (error: unknown) => void,
  ) {
    awaited.observe(this.wake);
  }

  dispatch(): void {
    let step;
    try {
      step = advance(this.coroutine, this.awaited);
    } catch (error) {
      this.onThrow(error);
      return;
    }
    if (step.done === true) this.onReturn(step.value);
    else (this.awaited = step.value).observe(this.wake);
  }
}

/** Has the engine run the rest of a coroutine for which `advance` has returned `awaited`. */
export function resumeAfter<T>(
  awaited: Waitable,
  coroutine: Coroutine<T>,
  onReturn: (result: T) => void,
  onThrow: (error: unknown) => void,
): void {
  new Suspended(coroutine, awaited, onReturn, onThrow);
}

/** Starts a coroutine, and reports its outcome by a call, which may come before this returns. */
export function launch<T>(
  coroutine: Coroutine<T>,
  onReturn: (result: T) => void,
  onThrow: (error: unknown) => void,
): void {
  let step;
  try {
    step = advance(coroutine);
  } catch (error) {
    onThrow(error);
    return;
  }
  if (step.done === true) onReturn(step.value);
  else resumeAfter(step.value, coroutine, onReturn, onThrow);
}

/** Starts a coroutine, like a call of an `async` function. It does not keep the process alive. */
export function spawn<T>(coroutine: Coroutine<T>): Pending<T> {
  const outcome = new Pending<T>(false);
  launch(
    coroutine,
    (result) => outcome.resolve(result),
    (error) => outcome.reject(error as DatError),
  );
  return outcome;
}

/** Calls `action` at once if the operation has settled, and otherwise from inside its settlement. */
export function whenSettled(operation: Waitable, action: (error?: DatError) => void): void {
  const notify = (): void => action(operation.rejection?.error as DatError | undefined);
  operation.observe(notify);
  if (operation.isSettled) notify();
}

/** Waits for a promise, which needs the event loop. */
export function* awaitPromise<T>(promise: Promise<T>): Coroutine<T> {
  const pending = new Pending<T>(false);
  pending.observe(noop);
  promise.then(
    (result) => pending.resolve(result),
    (error: unknown) => pending.reject(error as DatError),
  );
  yield pending;
  return pending.result as T;
}
