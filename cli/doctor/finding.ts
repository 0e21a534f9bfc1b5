import type { Fault } from '../../ffi/rdma/faults.js';

/** The outcome of one check. Its keys and values are those of `udapl doctor --json`. */
export interface Finding {
  readonly check: Fault['kind'] | 'memlock' | 'dat-conf' | 'loopback';
  /** A warning is a fault in something that may be unused. It does not fail the command. */
  readonly status: 'ok' | 'warning' | 'failed';
  readonly adapter?: string;
  readonly message: string;
  readonly remedy?: string;
}

export function findingOf(fault: Fault, status: Finding['status'], adapter?: string): Finding {
  return { check: fault.kind, status, adapter, message: fault.problem, remedy: fault.remedy };
}
