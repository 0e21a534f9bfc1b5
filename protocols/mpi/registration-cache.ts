/**
 * The registration cache. The application's long arrays are registered so that they move with no
 * copy. An entry is evicted when the cache is full, least recently used first, or after at least
 * `IDLE_MS` without use.
 */
import { DatError } from '../../dat/index.js';
import { Timer } from '../../runtime/timers.js';
import { warnOfSlowPath } from '../../support/slow-path.js';
import type { Registration, Session } from '../messaging/index.js';
import { isWorthRegistering, type TypedArray } from './values.js';

/**
 * The cache is small because an entry keeps its array from being garbage-collected, and on an RDMA
 * device pins its pages.
 */
const MAX_ENTRIES = 64;
const MAX_BYTES = 1 << 26;
const IDLE_MS = 1000;

interface Entry {
  readonly session: Session;
  readonly registration: Registration;
  isIdle: boolean;
}

function covers({ bytes }: Registration, { buffer, byteOffset, byteLength }: TypedArray): boolean {
  const offset = byteOffset - bytes.byteOffset;
  return bytes.buffer === buffer && offset >= 0 && offset + byteLength <= bytes.length;
}

/** `false` if the connection is faster when long messages are copied through staging buffers. */
const sendsInPlace = ({ endpoint }: Session): boolean =>
  endpoint.connection.info?.prefersStagedSends !== true;

export class RegistrationCache {
  /** Maps each entry to its length in bytes at registration, least recently used first. */
  private readonly entries = new Map<Entry, number>();
  private bytes = 0;
  private timer: Timer | undefined = undefined;

  prepareSource(session: Session, array: TypedArray): void {
    if (sendsInPlace(session)) this.prepareSink(session, array);
  }

  /** Registers an array that is about to be used. If that fails, the session copies it. */
  prepareSink(session: Session, array: TypedArray): void {
    if (!isWorthRegistering(array)) return;
    for (const [entry, length] of this.entries) {
      if (entry.session !== session || !covers(entry.registration, array)) continue;
      entry.isIdle = false;
      this.entries.delete(entry);
      this.entries.set(entry, length);
      return;
    }
    this.evictWhile(
      () => this.entries.size >= MAX_ENTRIES || this.bytes + array.byteLength > MAX_BYTES,
    );
    try {
      const registration = session.memory.register(array, sendsInPlace(session));
      this.entries.set({ session, registration, isIdle: false }, array.byteLength);
      this.bytes += array.byteLength;
      this.timer ??= Timer.every(IDLE_MS, this.sweep).unref();
    } catch (error) {
      if (!(error instanceof DatError)) throw error;
      // Frees locked memory, which the session's staging buffers need too.
      if (error.code === 'DAT_INSUFFICIENT_RESOURCES') this.clear();
      // Each distinct warning is printed only once. Use two texts, so that a warning about one bad
      // array does not suppress a later one about a resource limit.
      const which = error.code === 'DAT_INVALID_PARAMETER' ? 'A long array' : 'Memory';
      const loss = `${which} could not be registered, so MPI messages are copied`;
      if (session.isOpen) warnOfSlowPath(loss, error);
    }
  }

  clear(): void {
    this.evictWhile(() => true);
  }

  private readonly sweep = (): void => {
    this.evictWhile(({ isIdle }) => isIdle);
    for (const entry of this.entries.keys()) entry.isIdle = true;
  };

  private evictWhile(test: (entry: Entry) => boolean): void {
    for (const [entry, length] of this.entries) {
      if (!test(entry)) return;
      entry.registration.close();
      this.entries.delete(entry);
      this.bytes -= length;
    }
    this.timer?.cancel();
    this.timer = undefined;
  }
}
