/** Where a peer error goes when nobody handles it and there is no connection to break. */

const warned = new WeakSet<Error>();

/** For `peerError`. Emits one process warning for each error. */
export function warnOfUnhandled(error: Error): void {
  if (warned.has(error)) return;
  warned.add(error);
  process.emitWarning(`Nothing handled this failure: ${error.message}`, {
    code: 'UDAPL_UNHANDLED',
  });
}
