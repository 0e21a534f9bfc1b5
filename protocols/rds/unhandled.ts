/**
 * Where a peer's error goes if the application does not handle it. Breaking the connection, as other
 * layers do, would end nothing here: it is shared by sockets, and it would reconnect.
 */
import type { DatError } from '../../dat/index.js';
import { counters } from './counters.js';

const tallies = new Map<string, number>();

/** Counts the error. It warns of the 1st, 10th, 100th and so on of a code, so no peer can flood a log. */
export function reportUnhandled(error: DatError, destination?: string): void {
  counters.unhandledErrors++;
  const tally = (tallies.get(error.code) ?? 0) + 1;
  tallies.set(error.code, tally);
  if (!/^10*$/.test(`${tally}`)) return;
  const where = destination === undefined ? '' : ` for ${destination}`;
  const message = `Unhandled RDS error${where} (${error.code}, ${tally} so far): ${error.message}`;
  process.emitWarning(message, { code: 'UDAPL_RDS_UNHANDLED' });
}
