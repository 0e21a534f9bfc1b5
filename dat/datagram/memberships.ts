import type { DatagramPeer, DatagramQueuePair } from '../../provider/datagrams.js';
import { engine } from '../../runtime/engine.js';
import { checkWait, Pending, type WaitOptions } from '../../runtime/pending.js';
import { checkBoolean, invalidState, readOptions } from '../../support/arguments.js';
import type { ConnectionEnd } from '../../support/connection-end.js';
import { checkGroup, DEFAULT_CONNECT_TIMEOUT_MS } from '../../support/connection-options.js';
import { DatError, toDatError } from '../../support/errors.js';
import { AddressHandle } from './address-handle.js';
import type { DatagramEndpoint } from './datagram-endpoint.js';

export interface JoinOptions extends WaitOptions {
  /** Joins to send to the group, and not to receive from it. */
  readonly sendOnly?: boolean;
}

export function readJoinOptions(options: JoinOptions): JoinOptions {
  return readOptions('join', options, ['sendOnly', 'timeout', 'signal']);
}

/** Checks the arguments, and returns the group's address in canonical form. */
function checkJoin(name: unknown, options: JoinOptions): string {
  const group = checkGroup(name);
  checkBoolean('sendOnly', options.sendOnly ?? false);
  checkWait('The join', options);
  return group;
}

/** One group that is joined or being joined. `handle` is set once the join has succeeded. */
interface Membership {
  readonly joined: Pending<AddressHandle>;
  native?: { close(): void };
  handle?: AddressHandle;
}

/** The multicast groups that one datagram endpoint has joined, or is joining. */
export class Memberships {
  private readonly groups = new Map<string, Membership>();

  constructor(private readonly endpoint: DatagramEndpoint) {}

  join(queuePair: DatagramQueuePair, name: string, options: JoinOptions): Promise<AddressHandle> {
    const group = checkJoin(name, options);
    const { sendOnly = false, timeout = DEFAULT_CONNECT_TIMEOUT_MS, signal } = options;
    if (this.groups.has(group)) throw invalidState(`The endpoint has joined ${group} already`);

    const membership: Membership = { joined: new Pending() };
    const deferIfCurrent = (action: () => void): void => {
      engine.defer(() => this.groups.get(group) === membership && action());
    };
    this.groups.set(group, membership);
    membership.joined.limit(`Joining ${group}`, { timeout, signal }, (error) => {
      this.fail(group, membership, error);
    });
    membership.native = queuePair.join(group, sendOnly, {
      succeeded: (peer) => deferIfCurrent(() => this.onJoined(group, membership, peer)),
      failed: (end) => deferIfCurrent(() => this.fail(group, membership, failure(group, end))),
    });
    return membership.joined.promise;
  }

  /** Returns whether the endpoint was a member of the group, or joining it. */
  leave(group: string): boolean {
    const membership = this.groups.get(group);
    if (membership === undefined) return false;
    this.groups.delete(group);
    membership.native?.close();
    if (membership.handle !== undefined) membership.handle.close();
    else membership.joined.rejectHandled(new DatError('DAT_ABORT', `${group} was left first`));
    return true;
  }

  leaveAll(): void {
    for (const group of this.groups.keys()) this.leave(group);
  }

  private onJoined(group: string, membership: Membership, peer: DatagramPeer): void {
    try {
      membership.handle ??= new AddressHandle(this.endpoint.zone, peer, () => this.leave(group));
      membership.joined.resolve(membership.handle);
    } catch (error) {
      this.fail(group, membership, toDatError(`join ${group}`, error));
    }
  }

  /** Rejects a pending join, or reports the loss of a group that had been joined. */
  private fail(group: string, { handle, joined }: Membership, error: DatError): void {
    const { endpoint } = this;
    if (handle === undefined) joined.reject(error);
    else endpoint.adapter.reportAsyncEvent({ type: 'group-lost', endpoint, group, error });
    this.leave(group);
  }
}

function failure(group: string, { reason, detail, cause }: ConnectionEnd): DatError {
  const message = `The group ${group} cannot be reached: ${detail}`;
  return new DatError('DAT_CONNECTION_EVENT_UNREACHABLE', message, { reason, cause });
}
