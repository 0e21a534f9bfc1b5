/** Registers the application's long arrays with their sessions, so that they move with no copy. */
import { DatError } from '../../dat/index.js';
import { warnOfSlowPath } from '../../support/slow-path.js';
import { RegistrationCache } from '../common/registration-cache.js';
import type { Registration, Session } from '../messaging/index.js';
import { isWorthRegistering, type TypedArray } from './values.js';

/** `false` if the connection is faster when long messages are copied through staging buffers. */
const sendsInPlace = ({ endpoint }: Session): boolean =>
  endpoint.connection.info?.prefersStagedSends !== true;

export class Registrations {
  private readonly cache = new RegistrationCache<Registration>();

  prepareSource(session: Session, array: TypedArray): void {
    if (sendsInPlace(session)) this.prepareSink(session, array);
  }

  /** Registers an array that is about to be used. If that fails, the session copies it. */
  prepareSink(session: Session, array: TypedArray): void {
    if (!isWorthRegistering(array)) return;
    const { cache } = this;
    const { memory } = session;
    try {
      const register = (): Registration => memory.register(array, sendsInPlace(session));
      // The session holds a registration for as long as a message uses it.
      cache.release(cache.acquire(memory.zone, array, false, register));
    } catch (error) {
      if (!(error instanceof DatError)) throw error;
      // Each distinct warning is printed only once. Use two texts, so that a warning about one bad
      // array does not suppress a later one about a resource limit.
      const which = error.code === 'DAT_INVALID_PARAMETER' ? 'A long array' : 'Memory';
      const loss = `${which} could not be registered, so MPI messages are copied`;
      if (session.isOpen) warnOfSlowPath(loss, error);
    }
  }

  close(): void {
    this.cache.close();
  }
}
