import type { Domain } from '../contract.js';
import type { Window, WorkRequest } from '../work.js';
import type { Grant, KeyTable } from './keys.js';
import type { SoftQueuePair } from './queue-pair.js';
import type { SoftRegistration } from './registration.js';

/** A bind gets its key when it is posted, and takes effect when its turn in the queue comes. */
export interface Binding {
  apply(): void;
  /** For a bind that never completed, whether or not it was applied. */
  cancel(): void;
}

export class SoftWindow implements Window {
  private grant: Grant | undefined = undefined;
  private closed = false;

  constructor(
    private readonly keys: KeyTable,
    private readonly domain: Domain,
    private readonly scoped: boolean,
  ) {}

  prepare(bind: WorkRequest, queuePair: SoftQueuePair): Binding {
    const grant = bind.spanCount === 0 ? undefined : this.reserve(bind, queuePair);
    bind.remoteKey = grant?.key ?? 0;
    return {
      apply: () => {
        this.revoke(this.grant);
        this.grant = grant;
        if (this.closed) this.revoke(grant);
        else if (grant !== undefined) this.keys.open(grant);
      },
      cancel: () => this.revoke(grant),
    };
  }

  close(): void {
    this.closed = true;
    this.revoke(this.grant);
  }

  private reserve({ spans: [span], access }: WorkRequest, queuePair: SoftQueuePair): Grant {
    return this.keys.reserve({
      domain: this.domain,
      registration: span.registration as SoftRegistration,
      offset: span.offset,
      length: span.length,
      access,
      scope: this.scoped ? queuePair : undefined,
    });
  }

  private revoke(grant: Grant | undefined): void {
    if (grant !== undefined) this.keys.revoke(grant);
  }
}
