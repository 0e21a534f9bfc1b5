/** Warns when a limit or a sandbox has cost speed or one-sidedness. */

const warned = new Set<string>();

/**
 * Emits one process warning in each thread for each `loss`, which is a fixed sentence. `cause` is
 * the error, or a clause for a person.
 */
export function warnOfSlowPath(loss: string, cause: unknown): void {
  if (warned.has(loss)) return;
  warned.add(loss);
  const detail = cause instanceof Error ? cause.message : String(cause);
  process.emitWarning(`${loss}: ${detail}`, { code: 'UDAPL_SLOW_PATH' });
}
