import type { Domain } from '../contract.js';
import type { Window, WorkRequest } from '../work.js';
import type { Grant, KeyTable } from './keys.js';
import type { SoftQueuePair } from './queue-pair.js';
import type { SoftRegistration } from './registration.js';

/**
 * A posted bind. Its rkey is allocated at posting, and becomes valid when the send queue reaches
 * the bind.
 */
export interface Binding {
  apply(): void;
  /** Revokes the key of a bind that never completed, whether or not it was applied. */
  cancel(): void;
}

/**
 * A memory window (`ibv_mw`). A `scoped` one is of type 2: valid only on the queue pair that bound
 * it.
 */
export class SoftWindow implements Window {
  private grant: Grant | undefined = undefined;
  private closed = false;

  constructor(
    private readonly keys: KeyTable,
    private readonly domain: Domain,
    private readonly scoped: boolean,
  ) {}

  /**
   * Called when a bind is posted. Reserves the new rkey and, as a side effect, stores it in
   * `bind.remoteKey` for the poster. A bind with no segment is an unbind, and gets key 0.
   */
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
