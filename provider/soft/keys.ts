/** Remote keys, and what each one opens. */
import { randomInt } from 'node:crypto';
import type { Domain } from '../contract.js';
import type { LinkDriver } from './link.js';
import type { SoftQueuePair } from './queue-pair.js';
import type { SoftRegistration } from './registration.js';

export interface GrantTerms {
  readonly domain: Domain;
  readonly registration: SoftRegistration;
  /** The range within the registration. */
  readonly offset: number;
  readonly length: number;
  /** `Access` bits. */
  readonly access: number;
  /** The only queue pair that it serves, whose peer may also invalidate it. */
  readonly scope: SoftQueuePair | undefined;
}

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

  /** Picks a key that nobody can guess. It opens nothing yet. */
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
