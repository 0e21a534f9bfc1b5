/** Where a peer error goes when nobody handles it and there is no connection to break. */

const tallies = new Map<string, number>();

/**
 * Emits a process warning for the 1st, 10th, 100th and so on of the errors with each code, so that
 * no peer can flood a log.
 */
export function warnOfUnhandled(error: Error & { readonly code: string }, subject?: string): void {
  const tally = (tallies.get(error.code) ?? 0) + 1;
  tallies.set(error.code, tally);
  if (!/^10*$/.test(`${tally}`)) return;
  const where = subject === undefined ? '' : ` for ${subject}`;
  const message = `Unhandled error${where} (${error.code}, ${tally} so far): ${error.message}`;
  process.emitWarning(message, { code: 'UDAPL_UNHANDLED' });
}
