/** What each RPC system under measurement provides. */
import { decode, encode } from '../../../protocols/common/codec/index.js';

export const HOST = '127.0.0.1';

/** The input and the result of every call, and each item of a stream. */
export const SMALL_OBJECT = { id: 42, name: 'sensor', values: [1.5, 2.5, 3.5], ok: true };
export type Small = typeof SMALL_OBJECT;

export interface Plan {
  readonly link: 'shm' | 'tcp';
  readonly port: number;
}

export interface Caller {
  echo(input: Small): Promise<Small>;
  /** Resolves after the last of `count` items. */
  stream?(count: number, onItem: (item: Small) => void): Promise<unknown>;
  /** Ends the server too. */
  close(): Promise<unknown>;
}

export interface System {
  serve(plan: Plan): Promise<unknown>;
  connect(plan: Plan): Promise<Caller>;
}

/** The peers get our codec, so that only their calls are compared. */
export const toBytes = (value: unknown): Buffer => Buffer.from(encode(value));

let buffer: ArrayBufferLike | undefined;
let view: DataView;

/** The codec caches a `Buffer` for each view, so one view serves all the messages in a buffer. */
export function fromBytes(bytes: Uint8Array): unknown {
  if (bytes.buffer !== buffer) view = new DataView((buffer = bytes.buffer));
  return decode(view, bytes.byteOffset, bytes.length);
}
