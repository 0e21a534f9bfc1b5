/** The errors with which a session ends. */
import { DatError } from '../../dat/index.js';
import type { Settings } from './settings.js';

/** The error of a session that `cause` has broken. A cause that is itself a break is kept. */
export function brokenError({ subject }: Settings, cause: unknown): DatError {
  if (cause instanceof DatError && cause.reason === 'broken') return cause;
  const detail = cause instanceof Error ? cause.message : String(cause);
  const details = { reason: 'broken', cause: cause instanceof Error ? cause : undefined } as const;
  return new DatError('DAT_CONNECTION_EVENT_BROKEN', `${subject} broke: ${detail}`, details);
}

/** What a part of a session throws to break it. It becomes the cause of a `brokenError`. */
const fault = (detail: string): DatError => new DatError('DAT_CONNECTION_EVENT_BROKEN', detail);

/** The peer has violated the wire format. `what` completes "the peer sent". */
export const protocolError = (what: string): DatError => fault(`the peer sent ${what}`);

export const oversizeError = (length: number, limit: number): DatError =>
  protocolError(`a message of ${length} bytes, and maxMessageSize is ${limit}`);

/** The application has detached or resized a buffer that a message was using. */
export const detachedMemoryError = (): DatError =>
  fault('the memory of a message was transferred while it was moving');
