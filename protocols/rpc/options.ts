/** The options that servers, clients and pools share. */
import type { WaitOptions } from '../../dat/index.js';
import { checkWait, WAIT_OPTIONS } from '../../runtime/pending.js';
import { checkChoice, checkInteger, readOptions } from '../../support/arguments.js';
import type { ChannelOptions } from '../channel/index.js';
import { type Overflow, OVERFLOWS } from './source.js';
import { MAX_CHUNK, MAX_INLINE, MAX_WINDOW } from './wire.js';

export interface CallOptions extends WaitOptions {
  /** For an Observable that has filled its buffer, on either side; `'error'` by default. */
  readonly overflow?: Overflow;
}

export interface StreamOptions extends CallOptions {
  /** How many items the server may send ahead of the reader; 64 by default. */
  readonly window?: number;
}

/** The names of a type's options. The compiler refuses a record that lacks one, or has another. */
export const namesOf = <Options>(all: Record<keyof Options, true>): (keyof Options & string)[] =>
  Object.keys(all) as (keyof Options & string)[];

export const CHANNEL_OPTIONS = namesOf<ChannelOptions>({
  adapter: true,
  adapterOptions: true,
  token: true,
  window: true,
  maxMessageSize: true,
  maxBufferedAmount: true,
  keepAlive: true,
  typeOfService: true,
});
export const CALL_OPTIONS = [...WAIT_OPTIONS, 'overflow'] as const;
export const STREAM_OPTIONS = [...CALL_OPTIONS, 'window'] as const;

/** Returns a checked copy of the options that `known` names. */
export function readCallOptions<Options extends StreamOptions>(
  call: string,
  given: Options,
  known: readonly (keyof Options & string)[],
): Options {
  const options = readOptions(call, given, known);
  checkWait('The call', options);
  if (options.overflow !== undefined) checkChoice('overflow', options.overflow, OVERFLOWS);
  if (options.window !== undefined) checkInteger('window', options.window, 1, MAX_WINDOW);
  return options;
}

/** The options of a channel that a connection applies by itself, to values and to frames. */
export interface ConnectionLimits {
  readonly maxMessageSize: number;
  readonly maxBufferedAmount: number;
}

/** Room for the frames that are not results, while a peer does not read. */
const BUFFERED_FRAMES = 1 << 24;

/**
 * Separates the connection's own limits from the options of its channel, whose longest message is a
 * chunk. The default `maxBufferedAmount` has room for a waiting result from each of `calls`.
 */
export function splitOptions<Options extends ChannelOptions>(
  options: Options,
  calls: number,
): { limits: ConnectionLimits; channelOptions: Options } {
  const { maxMessageSize = 2 ** 30, maxBufferedAmount = BUFFERED_FRAMES + calls * MAX_INLINE } =
    options;
  checkInteger('maxMessageSize', maxMessageSize, 1, 2 ** 31);
  if (maxBufferedAmount !== Infinity) {
    checkInteger('maxBufferedAmount', maxBufferedAmount, 0, Number.MAX_SAFE_INTEGER);
  }
  return {
    limits: { maxMessageSize, maxBufferedAmount },
    channelOptions: { ...options, maxMessageSize: MAX_CHUNK, maxBufferedAmount: Infinity },
  };
}
