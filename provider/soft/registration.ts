import type { Block } from '../../ffi/memory/copy.js';
import { NO_BYTES } from '../../support/arguments.js';
import type { Domain, RegisterOptions } from '../contract.js';
import type { Memory, Registration } from '../work.js';
import type { Grant, KeyTable } from './keys.js';

export interface SoftRegistration extends Registration, Block {
  /** The region's own key and those of the windows bound to it. `KeyTable` maintains the set. */
  readonly grants: Set<Grant>;
}

const NO_MEMORY: Memory = { address: 0, length: 0, bytes: NO_BYTES };
const CLOSED = { memory: NO_MEMORY, bytes: NO_BYTES, view: new DataView(NO_BYTES.buffer) };

/** The counterpart of `ibv_reg_mr`. Nothing is pinned, and the lkey equals the rkey. */
export function register(
  keys: KeyTable,
  domain: Domain,
  memory: Memory,
  { access, zeroBased }: RegisterOptions,
): SoftRegistration {
  const { address, bytes, length } = memory;
  const registration = {
    memory,
    address,
    bytes,
    view: new DataView(bytes.buffer, bytes.byteOffset, length),
    localAddress: address,
    localKey: 0,
    remoteAddress: zeroBased ? 0 : address,
    remoteKey: 0,
    grants: new Set<Grant>(),
    close(): void {
      for (const grant of registration.grants) keys.revoke(grant);
      // A connection's cursor may still point here, and must not keep the memory alive.
      Object.assign(registration, CLOSED);
    },
  };
  const grant = keys.reserve({ domain, registration, offset: 0, length, access, scope: undefined });
  registration.localKey = registration.remoteKey = grant.key;
  keys.open(grant);
  return registration;
}
