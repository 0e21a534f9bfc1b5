import { Access } from '../work.js';

/** Why a peer may not reach the memory that it named. */
export type Refusal = 'key' | 'rights' | 'bounds';

const FAULTS = {
  key: 'with an invalid key',
  bounds: 'out of bounds',
  rights: 'that its key does not allow',
};

/** What the peer asked for, in words: "a write out of bounds". `access` is the bit that it needed. */
export function describeRefused(access: number, refusal: Refusal): string {
  if (access === Access.remoteAtomic) return `an atomic operation ${FAULTS[refusal]}`;
  return `${access === Access.remoteRead ? 'a read' : 'a write'} ${FAULTS[refusal]}`;
}
