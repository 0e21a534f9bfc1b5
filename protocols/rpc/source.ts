/** Takes items from an iterable or an Observable, and encodes them, as fast as a sink wants them. */
import { Readable } from 'node:stream';
import { isObservable, noop, type Observable, Subject, takeUntil } from 'rxjs';
import { handled } from '../../runtime/pending.js';
import { captureContext } from '../../runtime/streams.js';
import { Fifo } from '../../support/fifo.js';
import { DatError } from '../channel/index.js';
import { OutgoingValue } from './values.js';

/** What happens to an Observable's item that finds the buffer full. */
export type Overflow = 'error' | 'drop-oldest' | 'drop-newest';
export const OVERFLOWS: readonly Overflow[] = ['error', 'drop-oldest', 'drop-newest'];

export interface Buffering {
  readonly items: number;
  /** The bytes of encodings, without large arrays, which are not copied. One item always fits. */
  readonly bytes: number;
  readonly overflow: Overflow;
}

/** No peer chooses a caller's own source, so its buffer can be long enough for `from(array)`. */
export const localBuffering = (overflow: Overflow = 'error'): Buffering => ({
  items: 1 << 20,
  bytes: 1 << 28,
  overflow,
});

export type Stream = AsyncIterable<unknown> | Observable<unknown>;

export const isStream = (value: unknown): value is Stream =>
  typeof value === 'object' &&
  value !== null &&
  (Symbol.asyncIterator in value || isObservable(value));

/** Ends a stream that nobody will read, since it may hold a file. An Observable holds nothing yet. */
export function discard(items: unknown): void {
  if (items instanceof Readable) items.on('error', noop).destroy();
  else if (isStream(items) && Symbol.asyncIterator in items) {
    void handled(Promise.resolve().then(() => items[Symbol.asyncIterator]().return?.()));
  }
}

/** An Observable that is endless and synchronous would otherwise drop items for ever. */
const MAX_DROPS_IN_SUBSCRIBE = 1 << 22;

export interface Sink {
  /** After returning `false`, the sink must call `Source.pump` when it has room again. */
  wantsItem(): boolean;
  /** What this throws goes to `onSourceError`. The sink must `keep()` a value that it holds. */
  put(item: OutgoingValue): void;
  /** Exactly one of these is called, unless the source is stopped first. */
  onSourceEnd(): void;
  onSourceError(error: unknown): void;
}

export class Source {
  /** An iterator runs in the async context in which its stream began. */
  private readonly context = captureContext();
  private iterator: AsyncIterator<unknown> | Iterator<unknown> | undefined = undefined;
  private readable: Readable | undefined = undefined;
  private isAsync = false;
  private dropsLeft = Infinity;
  private isPumping = false;
  private isStopped = false;
  private readonly stopped$ = new Subject<void>();
  private readonly buffer = new Fifo<OutgoingValue>();
  private bufferedBytes = 0;
  /** How an Observable has ended. That is reported after the items in the buffer. */
  private ending: { readonly error?: unknown } | undefined = undefined;

  constructor(
    private readonly sink: Sink,
    private readonly buffering: Buffering,
  ) {}

  /** An Observable that is also async iterable, like a handler's input, is iterated for back-pressure. */
  start(items: Stream | Iterable<unknown>): void {
    // A Node stream's iterator neither listens for errors before its first read, nor ends during one.
    if (items instanceof Readable) this.readable = items.on('error', noop);
    try {
      this.isAsync = Symbol.asyncIterator in Object(items);
      if (this.isAsync) this.iterator = (items as AsyncIterable<unknown>)[Symbol.asyncIterator]();
      else if (isObservable(items)) this.subscribe(items);
      else this.iterator = (items as Iterable<unknown>)[Symbol.iterator]();
    } catch (error) {
      this.fail(error);
    }
    this.pump();
  }

  pump(): void {
    if (this.isPumping || this.isStopped) return;
    this.isPumping = true;
    if (this.iterator === undefined) this.drainBuffer();
    else void this.context.runInAsyncScope(this.iterate, undefined, this.iterator);
  }

  /** Unsubscribes, or ends the iteration. The sink hears no more. */
  stop(): void {
    if (this.isStopped) return;
    const { iterator } = this;
    this.isStopped = true;
    this.buffer.clear();
    this.stopped$.next();
    this.readable?.destroy();
    // A generator that is running cannot be ended, so this waits a microtask.
    if (iterator !== undefined) void handled(Promise.resolve().then(() => iterator.return?.()));
  }

  private readonly iterate = async (iterator: NonNullable<Source['iterator']>): Promise<void> => {
    try {
      while (!this.isStopped && this.sink.wantsItem()) {
        const step = iterator.next();
        const { done, value } = (this.isAsync ? await step : step) as IteratorResult<
          unknown,
          unknown
        >;
        if (done === true) this.finish();
        else if (!this.isStopped) this.put(new OutgoingValue(value));
      }
    } catch (error) {
      this.fail(error);
    }
    this.isPumping = false;
  };

  private subscribe(items$: Observable<unknown>): void {
    const end = (ending: Source['ending']): void => {
      this.ending = ending;
      this.pump();
    };
    this.dropsLeft = MAX_DROPS_IN_SUBSCRIBE;
    items$.pipe(takeUntil(this.stopped$)).subscribe({
      next: (item) => {
        try {
          this.push(new OutgoingValue(item));
        } catch (error) {
          this.fail(error);
        }
      },
      error: (error: unknown) => end({ error }),
      complete: () => end({}),
    });
    this.dropsLeft = Infinity;
  }

  private push(item: OutgoingValue): void {
    const { buffer, buffering } = this;
    if (buffer.length === 0 && this.sink.wantsItem()) {
      this.put(item);
      return;
    }
    const { length } = item.frame;
    while (buffer.length >= buffering.items || this.lacksBytesFor(length)) {
      if (buffering.overflow === 'error' || this.dropsLeft-- === 0)
        throw overflowError(buffer.length);
      if (buffering.overflow === 'drop-newest') return;
      this.shift();
    }
    buffer.push(item.keep());
    this.bufferedBytes += length;
  }

  private lacksBytesFor(length: number): boolean {
    return this.buffer.length > 0 && this.bufferedBytes + length > this.buffering.bytes;
  }

  private shift(): OutgoingValue {
    const item = this.buffer.shift();
    this.bufferedBytes -= item.frame.length;
    return item;
  }

  private drainBuffer(): void {
    const { buffer } = this;
    try {
      while (buffer.length > 0 && this.sink.wantsItem()) this.put(this.shift());
    } catch (error) {
      this.fail(error);
    }
    this.isPumping = false;
    const { ending } = this;
    if (ending === undefined || buffer.length > 0) return;
    if ('error' in ending) this.fail(ending.error);
    else this.finish();
  }

  /** A getter of the item may have stopped the source. */
  private put(item: OutgoingValue): void {
    if (!this.isStopped) this.sink.put(item);
  }

  private finish(): void {
    if (this.isStopped) return;
    this.isStopped = true;
    this.sink.onSourceEnd();
  }

  private fail(error: unknown): void {
    if (this.isStopped) return;
    this.stop();
    this.sink.onSourceError(error);
  }
}

function overflowError(items: number): DatError {
  const message = `An Observable is more than ${items} items ahead of its reader`;
  const advice = 'return an async iterable, which waits for it, or raise buffer, or set overflow';
  return new DatError('DAT_QUEUE_FULL', `${message}; ${advice}`);
}
