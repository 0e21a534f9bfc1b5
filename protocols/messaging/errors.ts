/** The errors with which a session ends. */
import { DatError } from '../../dat/index.js';

/** The error of a call that is made after an orderly end or close. */
export function disconnectedError(message: string): DatError {
  return new DatError('DAT_CONNECTION_EVENT_DISCONNECTED', message, { reason: 'disconnected' });
}

export function brokenError(detail: string, cause?: unknown): DatError {
  const details = { reason: 'broken', cause } as const;
  return new DatError('DAT_CONNECTION_EVENT_BROKEN', `The channel broke: ${detail}`, details);
}

/** The peer has violated the wire format. `what` completes "the peer sent". */
export const protocolError = (what: string): DatError => brokenError(`the peer sent ${what}`);

export const oversizeError = (length: number, limit: number): DatError =>
  protocolError(`a message of ${length} bytes, and maxMessageSize is ${limit}`);

/** The application has detached or resized a buffer that a message was using. */
export const detachedMemoryError = (): DatError =>
  brokenError('the memory of a message was transferred while it was moving');
