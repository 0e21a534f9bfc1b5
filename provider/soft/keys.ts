/** The table of rkeys (STags), like an adapter's memory protection table. */
import { randomInt } from 'node:crypto';
import type { Domain } from '../contract.js';
import type { LinkDriver } from './link.js';
import type { SoftQueuePair } from './queue-pair.js';
import type { SoftRegistration } from './registration.js';

/** What an rkey gives access to. */
export interface GrantTerms {
  readonly domain: Domain;
  readonly registration: SoftRegistration;
  /** The range within the registration. */
  readonly offset: number;
  readonly length: number;
  /** `Access` bits. */
  readonly access: number;
  /**
   * For a type 2 memory window: the only queue pair on which the key is valid. Its peer may
   * invalidate the key.
   */
  readonly scope: SoftQueuePair | undefined;
}

/** One rkey, of a memory region or of a bound window. It is valid only while `open`. */
export class Grant {
  state: 'reserved' | 'open' | 'revoked' = 'reserved';

  constructor(
    /** A signed 32-bit word. */
    readonly key: number,
    readonly terms: GrantTerms,
  ) {}
}

export class KeyTable {
  private readonly grants = new Map<number, Grant>();

  constructor(private readonly links: readonly LinkDriver[]) {}

  /** Allocates a random, unguessable key. The key is not valid until `open`. */
  reserve(terms: GrantTerms): Grant {
    let key: number;
    do key = randomInt(1, 2 ** 32) | 0;
    while (this.grants.has(key));
    const grant = new Grant(key, terms);
    this.grants.set(key, grant);
    terms.registration.grants.add(grant);
    terms.scope?.grants.add(grant);
    return grant;
  }

  open(grant: Grant): void {
    if (grant.state !== 'reserved') return;
    grant.state = 'open';
    for (const link of this.links) link.granted?.(grant);
  }

  find(key: number): Grant | undefined {
    const grant = this.grants.get(key);
    return grant?.state === 'open' ? grant : undefined;
  }

  revoke(grant: Grant): void {
    if (grant.state === 'revoked') return;
    if (grant.state === 'open') for (const link of this.links) link.revoking(grant);
    grant.state = 'revoked';
    this.grants.delete(grant.key);
    grant.terms.registration.grants.delete(grant);
    grant.terms.scope?.grants.delete(grant);
  }
}
