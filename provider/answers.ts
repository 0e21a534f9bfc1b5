import type { WorkRequest } from './work.js';

/** Whether the peer answers the request with data. */
export function isAnswered({ operation }: WorkRequest): boolean {
  return operation === 'read' || operation === 'fetch-add' || operation === 'compare-swap';
}
