/**
 * Where a peer's error goes if the application does not handle it. Breaking the connection, as other
 * layers do, would end nothing here: it is shared by sockets, and it would reconnect.
 */
import type { DatError } from '../../dat/index.js';
import { warnOfUnhandled } from '../../runtime/unhandled.js';
import { counters } from './counters.js';

export function reportUnhandled(error: DatError, destination?: string): void {
  counters.unhandledErrors++;
  warnOfUnhandled(error, destination);
}
