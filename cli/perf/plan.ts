/** The parameters of a test, and the handshake that carries them in private data. */
import { RemoteSegment } from '../../dat/index.js';
import { CommandError } from '../terminal.js';

/** The handshake carries indexes into `TESTS` and `STYLES`, so add only at their ends. */
export const TESTS = [
  'send-lat',
  'write-lat',
  'read-lat',
  'send-rate',
  'send-bw',
  'write-bw',
  'read-bw',
] as const;
export const STYLES = ['poll', 'stream', 'promise'] as const;

export type Test = (typeof TESTS)[number];
export type Style = (typeof STYLES)[number];

export interface Plan {
  readonly test: Test;
  readonly style: Style;
  readonly size: number;
}

/** The largest message, in bytes. Each end registers two buffers of the message size. */
export const MAX_SIZE = 2 ** 28;

export const isLatency = (test: Test): boolean => test.endsWith('-lat');
export const defaultSize = (test: Test): number => (test.endsWith('-bw') ? 65536 : 8);
/** It returns a literal, which V8 compares by identity. */
export const operationOf = (test: Test): 'send' | 'write' | 'read' =>
  test.startsWith('send') ? 'send' : test.startsWith('write') ? 'write' : 'read';

const MAGIC = 'uprf';
const VERSION = 1;
/**
 * Offsets in the private data of the connect and of the accept. Numbers are big-endian.
 *
 *     0       4         5      6       7   8      12                           28
 *     | uprf  | version | test | style | 0 | size | the region's RemoteSegment |
 */
const AT = { version: 4, test: 5, style: 6, size: 8, memory: 12, end: 28 } as const;

export function encodeHello({ test, style, size }: Plan, memory: RemoteSegment): Uint8Array {
  const hello = Buffer.alloc(AT.end);
  hello.write(MAGIC, 'latin1');
  hello[AT.version] = VERSION;
  hello[AT.test] = TESTS.indexOf(test);
  hello[AT.style] = STYLES.indexOf(style);
  hello.writeUInt32BE(size, AT.size);
  hello.set(memory.encode(), AT.memory);
  return hello;
}

export function decodeHello(bytes: Uint8Array): { plan: Plan; memory: RemoteSegment } {
  const hello = Buffer.from(bytes);
  if (hello.length <= AT.version || hello.toString('latin1', 0, AT.version) !== MAGIC) {
    throw new CommandError('the peer is not udapl perf');
  }
  if (hello[AT.version] !== VERSION) {
    throw new CommandError(`protocol version ${hello[AT.version]} is not version ${VERSION}`);
  }
  const test = TESTS.at(hello[AT.test]);
  const style = STYLES.at(hello[AT.style]);
  if (hello.length < AT.end || test === undefined || style === undefined) {
    throw new CommandError('the handshake is malformed');
  }
  const size = hello.readUInt32BE(AT.size);
  if (size < 1 || size > MAX_SIZE) {
    throw new CommandError(`the size must be from 1 to ${MAX_SIZE}, not ${size}`);
  }
  return { plan: { test, style, size }, memory: RemoteSegment.decode(hello.subarray(AT.memory)) };
}
