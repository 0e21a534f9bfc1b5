/**
 * Warns when a system limit or a sandbox forces a fallback that is slower, or that needs the peer's
 * CPU for one-sided operations.
 */

const warned = new Set<string>();

/**
 * Emits a process warning, once in each thread for each `loss`. `loss` is a constant sentence that
 * states what was lost. `cause` is the error, or a clause that explains why.
 */
export function warnOfSlowPath(loss: string, cause: unknown): void {
  if (warned.has(loss)) return;
  warned.add(loss);
  const detail = cause instanceof Error ? cause.message : String(cause);
  process.emitWarning(`${loss}: ${detail}`, { code: 'UDAPL_SLOW_PATH' });
}
