import { inspect, type InspectOptions } from 'node:util';
import type { Observable } from 'rxjs';
import type { Link, WaitOptions } from '../../dat/index.js';
import { isPeerError, markPeerError } from '../../runtime/peer-errors.js';
import { checkWait, Pending, rejection } from '../../runtime/pending.js';
import { Timer } from '../../runtime/timers.js';
import { warnOfUnhandled } from '../../runtime/unhandled.js';
import { checkObject, invalidParameter } from '../../support/arguments.js';
import { DEFAULT_CONNECT_TIMEOUT_MS } from '../../support/connection-options.js';
import { printState } from '../../support/print-state.js';
import { printable } from '../../support/printable.js';
import { type ConnectOptions, DatError } from '../channel/index.js';
import { Balancer } from './balancer.js';
import { type Caller, ClientCall, Failure } from './client-call.js';
import { type Feed, iterateFeed, observeFeed } from './item-queue.js';
import {
  CALL_OPTIONS,
  type CallOptions,
  readCallOptions,
  splitOptions,
  STREAM_OPTIONS,
  type StreamOptions,
} from './options.js';
import { isStream, type Stream } from './source.js';
import { DEFAULT_WINDOW, StreamReceiver } from './stream-receiver.js';
import { CALLS, isTraced, trace } from './tracing.js';
import type { Arguments, CallName, ItemOf, ResultOf, StreamName, UntypedService } from './types.js';
import type { ServerAddress } from './upstream.js';
import { OutgoingValue } from './values.js';

/** How long a pool that has one server waits for the others, before it starts without them. */
const POOL_GRACE_MS = 1000;

/**
 * Calls a service. It reconnects by itself, and keeps the process alive until it is closed, unless
 * `unref()` is called.
 */
export class Client<Service = UntypedService> implements AsyncDisposable {
  /** @internal */
  protected readonly balancer: Balancer;

  /** @internal */
  constructor(balancer: Balancer) {
    this.balancer = balancer;
  }

  /** Whether a call could be sent now, and would not have to wait for a connection. */
  get isConnected(): boolean {
    return this.balancer.upstreams.some(({ connection }) => connection !== undefined);
  }

  /** What carries the connection, or a pool's first, while there is one. */
  get link(): Link | undefined {
    return this.balancer.upstreams.find(({ connection }) => connection)?.connection?.channel.link;
  }

  /**
   * Calls a method, at most once. Leave the input's large arrays alone until the promise settles. An
   * input that is an Observable or an async iterable is sent as a stream.
   */
  call<Name extends CallName<Service>>(
    method: Name,
    ...rest: Arguments<Service[Name], CallOptions>
  ): Promise<ResultOf<Service[Name]>>;
  call(method: string, input?: unknown, options?: CallOptions): Promise<unknown> {
    try {
      if (options !== undefined) options = readCallOptions('call', options, CALL_OPTIONS);
      const encoded = encodeInput(method, input);
      const pending = new Pending<unknown>();
      const call = new ClientCall(method, encoded, pending, undefined, options?.overflow);
      if (options !== undefined) limitCall(this.balancer, call, pending, options);
      startCall(this.balancer, call, input);
      return pending.promise;
    } catch (error) {
      return rejection(error);
    }
  }

  /** Calls a streaming method on each subscription. Unsubscribing tears down the server's side. */
  stream$<Name extends StreamName<Service>>(
    method: Name,
    ...rest: Arguments<Service[Name], StreamOptions>
  ): Observable<ItemOf<Service[Name]>>;
  stream$(method: string, input?: unknown, options: StreamOptions = {}): Observable<unknown> {
    return observeFeed(() => this.openStream(method, input, options));
  }

  /** Like `stream$`, for `for await`. Items are asked for only as the loop takes them. */
  stream<Name extends StreamName<Service>>(
    method: Name,
    ...rest: Arguments<Service[Name], StreamOptions>
  ): AsyncIterableIterator<ItemOf<Service[Name]>, undefined>;
  stream(
    method: string,
    input?: unknown,
    options: StreamOptions = {},
  ): AsyncIterableIterator<unknown, undefined> {
    return iterateFeed(() => this.openStream(method, input, options));
  }

  /** Fails the open calls and streams with `DAT_ABORT`, and disconnects. */
  close(): Promise<void> {
    return this.balancer.close();
  }

  /** Calls `close()`. */
  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** Undoes `unref()`. */
  ref(): this {
    this.balancer.loopRef.ref();
    return this;
  }

  /** Lets the process end although the client, or a stream, is open. A pending call still holds it. */
  unref(): this {
    this.balancer.loopRef.unref();
    return this;
  }

  /** @internal */
  [inspect.custom](_depth: number, options: InspectOptions): string {
    const { isConnected, link } = this;
    return printState(this, { isConnected, link }, options);
  }

  private openStream(method: string, input: unknown, given: StreamOptions): Feed {
    const { balancer } = this;
    const options = readCallOptions('stream', given, STREAM_OPTIONS);
    const encoded = encodeInput(method, input);
    const onBadItem = (error: DatError): void => call.onBadValue(error);
    const receiver = new StreamReceiver(
      balancer.loopRef,
      options.window ?? DEFAULT_WINDOW,
      onBadItem,
    );
    const { queue } = receiver;
    const timer = new Pending<unknown>(false);
    const caller: Caller = {
      resolve() {
        timer.resolve(undefined);
        queue.end();
      },
      reject(error) {
        timer.resolve(undefined);
        if (isPeerError(error) && error !== balancer.error)
          markPeerError(error as Error, warnOfStreamError);
        queue.fail(error);
      },
    };
    const call: ClientCall = new ClientCall(method, encoded, caller, receiver, options.overflow);
    limitCall(balancer, call, timer, { timeout: options.timeout }, (error) => queue.abort(error));
    queue.abortOn(`The call of '${method}'`, options.signal, (error) =>
      expire(balancer, call, error),
    );
    startCall(balancer, call, input);
    const cancel = (): void => {
      balancer.withdraw(call);
      call.abandon();
    };
    return { queue, cancel };
  }
}

/** The server chooses an error's code, so the warnings are counted under a fixed one. */
function warnOfStreamError({ message }: Error): void {
  warnOfUnhandled(new DatError('DAT_DTO_ERR_REMOTE_RESPONDER', printable(message)), 'a stream');
}

export function checkMethod(method: string): void {
  if (typeof method !== 'string') throw invalidParameter('method', 'a string', method);
}

function encodeInput(method: string, input: unknown): OutgoingValue | Stream {
  checkMethod(method);
  return isStream(input) ? input : new OutgoingValue(input);
}

/** Cancels the call at its timeout or signal, unless `pending` has settled. */
function limitCall(
  balancer: Balancer,
  call: ClientCall,
  pending: Pending<unknown>,
  options: WaitOptions,
  onExpiry?: (error: DatError) => void,
): void {
  pending.limit(`The call of '${call.method}'`, options, (error) => {
    onExpiry?.(error);
    expire(balancer, call, error);
  });
}

function expire(balancer: Balancer, call: ClientCall, error: DatError): void {
  const completion = call.connection?.largeSender.chunkOf(call);
  if (completion !== undefined) Object.defineProperty(error, 'completion', { value: completion });
  balancer.withdraw(call);
  if (error.code === 'DAT_TIMEOUT_EXPIRED') call.cancel(markPeerError(error), Failure.timedOut);
  else call.cancel(error);
}

export function startCall(balancer: Balancer, call: ClientCall, input: unknown): void {
  if (isTraced(CALLS)) startTraced(balancer, call, input);
  else balancer.submit(call);
  if (call.sender !== undefined) call.startInput(input as Stream);
}

function startTraced(balancer: Balancer, call: ClientCall, input: unknown): void {
  call.keepInput();
  trace(CALLS, { method: call.method, input }, (started) => {
    call.trace = started;
    if (!call.isSettled) balancer.submit(call);
  });
}

/**
 * Resolves once each server has been tried, or soon after one has answered. Throws the first one's
 * error if none has answered.
 */
export async function openBalancer(
  addresses: readonly ServerAddress[],
  { signal, ...options }: Omit<ConnectOptions, keyof ServerAddress>,
): Promise<Balancer> {
  const { timeout = DEFAULT_CONNECT_TIMEOUT_MS } = options;
  checkWait('The connect', { timeout, signal });
  const balancer = new Balancer({ ...splitOptions(options, 0), timeout });
  const attempts = addresses.map((address) => balancer.add(address).firstAttempt.promise);
  const opened = new Pending<void>();
  opened.limit('The connect', { signal }, (error) => opened.reject(error));
  let grace: Timer | undefined;
  for (const attempt of attempts) {
    void attempt.then((error) => {
      if (!error && !opened.isSettled) grace ??= Timer.after(POOL_GRACE_MS, () => opened.resolve());
    });
  }
  void Promise.all(attempts).then((errors) => {
    const error = errors.includes(undefined) ? undefined : errors.at(0);
    if (error === undefined) opened.resolve();
    else opened.reject(error);
  });
  try {
    await opened.promise;
    return balancer;
  } catch (error) {
    await balancer.close();
    throw error;
  } finally {
    grace?.cancel();
  }
}

/**
 * Connects to a server, and fails if the first attempt does. The options are those of a channel's
 * `connect`. Give `typeof service` as the type argument.
 */
export async function connect<Service = UntypedService>(
  options: ConnectOptions,
): Promise<Client<Service>> {
  const { host, port, ...rest } = checkObject('connect', options);
  return new Client(await openBalancer([{ host, port }], rest));
}
