/**
 * The memory of one connection's long messages. The application's long arrays go in the job's
 * registration cache, so that they move with no copy. A body is exposed to the receiver's reads:
 *
 * - in place, if the array may be registered, which stops it from being transferred meanwhile;
 * - or else as a snapshot, since the receiver could not tell that the array had been transferred.
 */
import { DatError, type RemoteSegment } from '../../dat/index.js';
import type { Waitable } from '../../runtime/coroutine.js';
import { bytesOf, isResizable } from '../../support/arguments.js';
import { warnOfSlowPath } from '../../support/slow-path.js';
import {
  OneSidedCall,
  type Pinned,
  Ranges,
  type Session,
  type Snapshots,
} from '../messaging/index.js';
import { Limit } from './format.js';
import { isWorthRegistering, type TypedArray } from './values.js';

/** Over shared memory a snapshot is announced in pieces, so that the two copies overlap. */
const MIN_PIECE = 1 << 16;

/** A body that the receiver can read with no help from this rank. */
export interface Exposure {
  /** Whether the receiver reads the application's own array, and not a snapshot. */
  readonly isInPlace: boolean;
  /** Calls `announce` with each piece in order, and at least once. */
  publish(announce: (piece: RemoteSegment) => void): void;
  release(): void;
}

export class LongBodies {
  private readonly snapshots: Snapshots;

  constructor(private readonly session: Session) {
    this.snapshots = session.memory.snapshots();
  }

  /** Whether the connection is faster when long messages are copied through its own buffers. */
  private get prefersCopies(): boolean {
    return this.session.endpoint.connection.info?.prefersStagedSends === true;
  }

  /** Returns `undefined` if reads need this rank's thread anyway, or if memory is short. */
  expose(body: TypedArray, mayCopy: boolean): Exposure | undefined {
    const { endpoint, isOpen } = this.session;
    const isDevice = endpoint.adapter.attributes.directMemoryAccess;
    const { info } = endpoint.connection;
    if (!isOpen || !(isDevice || info?.readDirectly !== undefined)) return undefined;
    const isInPlace =
      isWorthRegistering(body) &&
      !isResizable(body.buffer) &&
      (isDevice || info?.peerReadsRegistered?.() === true);
    const inPlace = isInPlace ? this.exposeInPlace(body) : undefined;
    return inPlace ?? (mayCopy ? this.exposeSnapshot(bytesOf(body)) : undefined);
  }

  private exposeInPlace(body: TypedArray): Exposure | undefined {
    const bytes = bytesOf(body);
    const pinned = this.register(body);
    if (pinned === undefined) return undefined;
    return {
      isInPlace: true,
      publish: (announce) => announce(pinned.region.remote(pinned.offsetOf(bytes), bytes.length)),
      release: () => pinned.release(),
    };
  }

  private exposeSnapshot(bytes: Uint8Array): Exposure | undefined {
    const { length } = bytes;
    const lease = this.snapshots.take(length);
    if (lease === undefined) return undefined;
    const step = this.prefersCopies
      ? Math.max(MIN_PIECE, Math.ceil(length / Limit.pieces))
      : length;
    return {
      isInPlace: false,
      publish(announce) {
        let at = 0;
        do {
          const piece = bytes.subarray(at, at + step);
          lease.block.bytes.set(piece, at);
          announce(lease.region.remote(at, piece.length));
          at += step;
        } while (at < length);
      },
      release: () => this.snapshots.give(lease),
    };
  }

  /** Starts to read a piece, which has at least one byte, into `sink`. */
  read(piece: RemoteSegment, sink: Uint8Array, isPrivate: boolean): Waitable {
    const { length } = piece;
    const call = new OneSidedCall(false, sink, piece, new Ranges([{ offset: 0, length }], length));
    call.isPrivate = isPrivate;
    try {
      const access = this.session.openRemoteAccess();
      access.add(call, undefined);
      access.pump();
    } catch (error) {
      this.session.fail(error);
    }
    return call.pending;
  }

  /** Registers an array that the session is about to send. If that fails, the session copies it. */
  prepareSource(array: TypedArray): void {
    if (!this.prefersCopies && isWorthRegistering(array)) this.register(array)?.release();
  }

  /** Like `prepareSource`. With `isExposed`, it is for `read`, which may need no registration. */
  prepareSink(array: TypedArray, isExposed: boolean): void {
    const readsDirectly = this.session.endpoint.connection.info?.readDirectly !== undefined;
    if (!(isExposed && readsDirectly) && isWorthRegistering(array)) this.register(array)?.release();
  }

  close(): void {
    this.snapshots.close();
  }

  private register(array: TypedArray): Pinned | undefined {
    const { session } = this;
    try {
      // A sink is readable too, so that an array which is received and then sent on is pinned once.
      return session.memory.cache(array, true);
    } catch (error) {
      if (!(error instanceof DatError)) throw error;
      // Each distinct warning is printed only once. Use two texts, so that a warning about one bad
      // array does not suppress a later one about a resource limit.
      const which = error.code === 'DAT_INVALID_PARAMETER' ? 'A long array' : 'Memory';
      const loss = `${which} could not be registered, so MPI messages are copied`;
      if (session.isOpen) warnOfSlowPath(loss, error);
      return undefined;
    }
  }
}
