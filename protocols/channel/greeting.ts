/** The private data of a connect, an accept and a reject. docs/channel.md describes it. */
import { createHmac, randomFillSync, timingSafeEqual } from 'node:crypto';
import type { InterfaceAdapter } from '../../dat/index.js';
import { MAX_WINDOW, type Settings } from './settings.js';
import { PROOF_SIZE } from './wire.js';

/** Neither this nor a greeting is in `Buffer`'s pool, which a web byte stream can detach. */
const MAGIC = Buffer.alloc(4, 'uDch');
const VERSION = 1;
const At = { version: 4, flags: 5, refusal: 6, window: 8, limit: 12, nonce: 16, proof: 32 };
const SIZE = At.proof + PROOF_SIZE;
const NEEDS_PROGRESS = 1;

/** Why a greeting is not good enough. A reject carries the index. */
const REFUSALS = ['stranger', 'version', 'token', 'busy'] as const;
export type Refusal = (typeof REFUSALS)[number];

export interface Greeting {
  readonly bytes: Buffer;
  readonly window: number;
  readonly maxMessageSize: number;
  /** Whether its device answers a read only when its thread is free. */
  readonly needsProgress: boolean;
}

function blank(): Buffer {
  const bytes = Buffer.alloc(SIZE);
  MAGIC.copy(bytes);
  bytes[At.version] = VERSION;
  return bytes;
}

function prove(token: Uint8Array, step: string, own: Buffer, answered?: Buffer): Buffer {
  const hmac = createHmac('sha256', token).update(step).update(own.subarray(0, At.proof));
  if (answered !== undefined) hmac.update(answered);
  return hmac.digest().subarray(0, PROOF_SIZE);
}

/** The client's greeting or, given that, the server's. */
export function greet(settings: Settings, adapter: InterfaceAdapter, answered?: Buffer): Buffer {
  const bytes = blank();
  bytes[At.flags] = adapter.attributes.needsTargetProgress ? NEEDS_PROGRESS : 0;
  bytes.writeUInt32LE(settings.window, At.window);
  bytes.writeUInt32LE(settings.maxMessageSize, At.limit);
  randomFillSync(bytes, At.nonce, At.proof - At.nonce);
  prove(settings.token, answered ? 'accept' : 'connect', bytes, answered).copy(bytes, At.proof);
  return bytes;
}

/** What the client says first. It covers the server's nonce, so a replayed connect gets nowhere. */
export const hello = (token: Uint8Array, client: Buffer, server: Buffer): Buffer =>
  prove(token, 'hello', client, server);

const isOurs = (bytes: Buffer): boolean =>
  bytes.length > At.version && MAGIC.equals(bytes.subarray(0, MAGIC.length));

export function readGreeting(
  data: Uint8Array,
  token: Uint8Array,
  answered?: Buffer,
): Greeting | Refusal {
  const bytes = Buffer.from(Uint8Array.from(data.subarray(0, SIZE)).buffer);
  if (!isOurs(bytes)) return 'stranger';
  if (bytes[At.version] !== VERSION) return 'version';
  if (bytes.length < SIZE) return 'stranger';
  const proof = prove(token, answered ? 'accept' : 'connect', bytes, answered);
  if (!timingSafeEqual(proof, bytes.subarray(At.proof))) return 'token';
  const window = bytes.readUInt32LE(At.window);
  const maxMessageSize = bytes.readUInt32LE(At.limit);
  if (window === 0 || window > MAX_WINDOW || maxMessageSize === 0) return 'stranger';
  return { bytes, window, maxMessageSize, needsProgress: (bytes[At.flags] & NEEDS_PROGRESS) !== 0 };
}

export function writeRefusal(refusal: Refusal): Buffer {
  const bytes = blank().subarray(0, At.window);
  bytes[At.refusal] = REFUSALS.indexOf(refusal);
  return bytes;
}

/** Gives nothing if the reject is not a channel server's. */
export function readRefusal(data: Uint8Array): Refusal | undefined {
  const bytes = Buffer.from(data);
  if (!isOurs(bytes)) return undefined;
  return bytes[At.version] === VERSION ? REFUSALS[bytes[At.refusal]] : 'version';
}

/** As a clause for the client. `data` is what the server answered. */
export function explain(refusal: Refusal, data: Uint8Array): string {
  return {
    stranger: 'what listens there is not a channel server; check the host and the port',
    version:
      `the server speaks version ${data[At.version]} of the channel protocol, and this is ` +
      `version ${VERSION}; upgrade the older side`,
    token: 'the two sides do not have the same token',
    busy: 'the server is full, and has no room for another channel; try again later',
  }[refusal];
}
