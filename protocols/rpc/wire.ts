/**
 * The frames of the protocol, which docs/rpc.md specifies. Each is one message of the channel, and
 * starts with this header. Numbers are little-endian.
 *
 *     0      1       2    4          8
 *     | kind | flags | id | argument | body
 *
 * `id` names a call. The client chooses it, and uses it again once the server has ended that call, with
 * an End, an Error, or a Result that is not large. A frame for an id that is not in use is ignored.
 */
import { DatError } from '../channel/index.js';

export const VERSION = 1;
/** The argument of a Hello: "uRPC". */
export const MAGIC = 0x43505275;
export const HEADER_SIZE = 8;

export const enum Kind {
  /** Its flags are the version, and its value is a `Greeting`. */
  hello = 1,
  /** The argument has the method's index in its low half, and a stream's window in its high half. */
  call = 2,
  result = 3,
  item = 4,
  error = 5,
  end = 6,
  cancel = 7,
  /** Allows as many more items as the argument. */
  credit = 8,
  /** Asks for the large value that has been offered. */
  fetch = 9,
  /** The next message is not a frame, but this many bytes of a large value. */
  chunk = 10,
  /** These three have the number of a handle as their argument. */
  grant = 11,
  revoke = 12,
  release = 13,
  /** The server is closing, and starts no more calls. */
  closing = 14,
}

export const enum Flag {
  /** In place of its value, the frame has the length of the encoding, and of the whole value. */
  large = 0x01,
  /** Of a Call: it has no value, and its input follows as items. */
  streamsInput = 0x02,
  /** Of a Call: it wants items, and not a Result. */
  streamsOutput = 0x04,
  /** Of a Call: from this bit on, the flags are 0 or else 1 more than an index into `OVERFLOWS`. */
  overflowShift = 3,
  /** Of an Error: the handler was not called, because the server is closing. */
  notStarted = 0x20,
  /** Of a Cancel: the cause is a timeout. */
  timedOut = 0x40,
}

/** The longest encoding that travels in its frame, which the channel then sends eagerly. */
export const MAX_INLINE = 1 << 14;
/** A frame waits behind at most one chunk. One of this size leaves an RDMA device with no copy. */
export const MAX_CHUNK = 1 << 21;
/** Ids have 16 bits, which calls and streams share. */
export const MAX_CALLS = 1 << 15;
export const MAX_WINDOW = 0xffff;

/** The value of a Hello. A client has no methods, and takes no calls or streams. */
export interface Greeting {
  readonly methods: readonly string[];
  readonly concurrency: number;
  readonly maxStreams: number;
  readonly maxMessageSize: number;
}

export function setHeader(
  frame: Uint8Array,
  kind: Kind,
  flags: number,
  id: number,
  argument: number,
): void {
  frame[0] = kind;
  frame[1] = flags;
  frame[2] = id;
  frame[3] = id >> 8;
  frame[4] = argument;
  frame[5] = argument >> 8;
  frame[6] = argument >> 16;
  frame[7] = argument >> 24;
}

/** The peer has broken a rule, which ends the connection. `what` completes "the peer sent". */
export const protocolError = (what: string): DatError =>
  new DatError('DAT_CONNECTION_EVENT_BROKEN', `The connection broke: the peer sent ${what}`, {
    reason: 'broken',
  });

export function addCredit(credit: number, items: number): number {
  if (items <= 0 || credit + items > MAX_WINDOW) throw protocolError('an impossible credit');
  return credit + items;
}

const isCount = (value: unknown, max: number): value is number =>
  Number.isInteger(value) && (value as number) >= 0 && (value as number) <= max;

/** Fields that a later release may add are ignored. */
export function checkGreeting(value: unknown): Greeting {
  const { methods, concurrency, maxStreams, maxMessageSize } = Object(value) as Partial<Greeting>;
  const isValid =
    Array.isArray(methods) &&
    methods.length <= MAX_INLINE &&
    Array.from<unknown>(methods).every((name) => typeof name === 'string') &&
    isCount(concurrency, MAX_CALLS) &&
    isCount(maxStreams, MAX_CALLS) &&
    isCount(maxMessageSize, Number.MAX_SAFE_INTEGER);
  if (!isValid) throw protocolError('a malformed hello');
  return { methods, concurrency, maxStreams, maxMessageSize };
}
