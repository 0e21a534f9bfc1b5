/**
 * The bytes between rank 0 and another rank. Rank 0 speaks first, so a rank sends nothing to some
 * other service that holds the port. Numbers are little-endian.
 *
 *     greeting   | "udapl-rv" | version (4) | nonce (16) |           once in each direction
 *     frame      | length (4) | kind (1) | rank (4) | text | tag (16) |
 *                             '--- AES-256-GCM, `length` bytes -------'
 *
 * Each direction's key is an HMAC of the job's name and both nonces, under the secret, and a frame's
 * IV is its number. So the secret never travels, and a frame that opens proves that its sender has it.
 */
import { createCipheriv, createDecipheriv, createHmac, randomBytes } from 'node:crypto';
import { protocolViolation } from '../../errors.js';
import type { Meeting } from './meeting.js';

const MAGIC = 'udapl-rv';
const VERSION = 1;
const NONCE_SIZE = 16;
const GREETING_SIZE = MAGIC.length + 4 + NONCE_SIZE;
const LENGTH_SIZE = 4;
const HEAD_SIZE = 5;
const TAG_SIZE = 16;
const CIPHER = 'aes-256-gcm';

/** The longest text of a frame, in bytes: before `welcome`, and then in each direction. */
export const MaxText = { handshake: 128, toRoot: 1 << 13, fromRoot: 1 << 26 } as const;

export const enum FrameKind {
  /** To rank 0. The text is the job's size. */
  hello,
  welcome,
  /** The text says why. */
  refused,
  /** A rank's part of an exchange or, from rank 0, its result. */
  data,
  /** The frame's rank has failed, and the text is the cause. */
  abort,
  /** From rank 0, after the last barrier: the connection is about to close. */
  goodbye,
}

export interface Frame {
  /** A `FrameKind`, unless the peer is at fault. */
  readonly kind: number;
  readonly rank: number;
  readonly text: string;
}

/** One direction of a connection. */
class Cipher {
  private count = 0;

  constructor(private readonly key: Buffer) {}

  seal(plain: Buffer): Buffer {
    const cipher = createCipheriv(CIPHER, this.key, this.nextIv());
    return Buffer.concat([cipher.update(plain), cipher.final(), cipher.getAuthTag()]);
  }

  open(sealed: Buffer): Buffer {
    const decipher = createDecipheriv(CIPHER, this.key, this.nextIv());
    decipher.setAuthTag(sealed.subarray(-TAG_SIZE));
    try {
      return Buffer.concat([decipher.update(sealed.subarray(0, -TAG_SIZE)), decipher.final()]);
    } catch {
      throw protocolViolation('a frame was not made with the secret of this job');
    }
  }

  private nextIv(): Buffer {
    const iv = Buffer.alloc(12);
    iv.writeUInt32LE(this.count++);
    return iv;
  }
}

/** Encodes and decodes at one end of a connection. It holds at most one incomplete frame. */
export class Codec {
  readonly greeting = Buffer.alloc(GREETING_SIZE);
  maxText: number = MaxText.handshake;
  private ciphers: { readonly out: Cipher; readonly in: Cipher } | undefined = undefined;
  private expected: 'greeting' | 'length' | 'frame' = 'greeting';
  private part = Buffer.alloc(GREETING_SIZE);
  private filled = 0;

  constructor(private readonly meeting: Pick<Meeting, 'rank' | 'secret' | 'name'>) {
    this.greeting.writeUInt32LE(VERSION, this.greeting.write(MAGIC));
    randomBytes(NONCE_SIZE).copy(this.greeting, GREETING_SIZE - NONCE_SIZE);
  }

  /** The peer's greeting must have been read. */
  encode({ kind, rank, text }: Frame): Buffer {
    const plain = Buffer.concat([Buffer.alloc(HEAD_SIZE), Buffer.from(text)]);
    plain.writeUInt32LE(rank, plain.writeUInt8(kind));
    const sealed = (this.ciphers?.out as Cipher).seal(plain);
    const length = Buffer.alloc(LENGTH_SIZE);
    length.writeUInt32LE(sealed.length);
    return Buffer.concat([length, sealed]);
  }

  /** Throws at the first thing that the format does not allow. */
  *decode(chunk: Buffer): Generator<Frame | 'greeting'> {
    for (let at = 0; at < chunk.length;) {
      const { part, expected } = this;
      const copied = chunk.copy(part, this.filled, at);
      at += copied;
      if ((this.filled += copied) < part.length) return;
      if (expected === 'length') {
        this.expect('frame', this.checkLength(part.readUInt32LE()));
        continue;
      }
      this.expect('length', LENGTH_SIZE);
      yield expected === 'greeting' ? this.readGreeting(part) : this.readFrame(part);
    }
  }

  private expect(next: 'length' | 'frame', size: number): void {
    this.expected = next;
    this.part = Buffer.alloc(size);
    this.filled = 0;
  }

  private checkLength(length: number): number {
    const textLength = length - HEAD_SIZE - TAG_SIZE;
    if (textLength >= 0 && textLength <= this.maxText) return length;
    throw protocolViolation(`a frame cannot have ${length} bytes`);
  }

  private readGreeting(theirs: Buffer): 'greeting' {
    if (theirs.toString('latin1', 0, MAGIC.length) !== MAGIC) {
      throw protocolViolation('it is not a rank');
    }
    const version = theirs.readUInt32LE(MAGIC.length);
    if (version !== VERSION) {
      throw protocolViolation(`it speaks version ${version} of the rendezvous, not ${VERSION}`);
    }
    const { rank, secret = '', name } = this.meeting;
    const greetings = rank === 0 ? [this.greeting, theirs] : [theirs, this.greeting];
    const cipherOf = (isFromRoot: boolean): Cipher => {
      const context = Buffer.concat([Buffer.of(Number(isFromRoot)), ...greetings]);
      return new Cipher(createHmac('sha256', secret).update(context).update(name).digest());
    };
    this.ciphers = { out: cipherOf(rank === 0), in: cipherOf(rank !== 0) };
    return 'greeting';
  }

  private readFrame(sealed: Buffer): Frame {
    const plain = (this.ciphers?.in as Cipher).open(sealed);
    return { kind: plain[0], rank: plain.readUInt32LE(1), text: plain.toString('utf8', HEAD_SIZE) };
  }
}
