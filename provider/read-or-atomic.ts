import type { WorkRequest } from './work.js';

/** Whether the request is a read or an atomic: those to which the responder replies with data. */
export function isReadOrAtomic({ operation }: WorkRequest): boolean {
  return operation === 'read' || operation === 'fetch-add' || operation === 'compare-swap';
}
