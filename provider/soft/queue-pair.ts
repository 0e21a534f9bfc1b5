import { isIPv4 } from 'node:net';
import type { ConnectionEnd } from '../../support/connection-end.js';
import type { ConnectionParameters, DialParameters } from '../../support/connection-options.js';
import { warnOfSlowPath } from '../../support/slow-path.js';
import type { SocketAddress } from '../attributes.js';
import type {
  ConnectionInfo,
  Domain,
  IncomingConnection,
  QueuePair,
  QueuePairEvents,
  QueuePairOptions,
} from '../contract.js';
import type { Resolver } from '../routes.js';
import type { WorkRequest } from '../work.js';
import type { Cursor } from './cursor.js';
import type { SoftCompletionQueue, SoftDevice } from './device.js';
import { type HeldPort, holdPort } from './held-port.js';
import type { Grant } from './keys.js';
import type { Connection } from './link.js';
import type { SoftRequest } from './listener.js';
import { ReceiveQueue, type SoftSharedQueue } from './receive-queue.js';
import type { Refusal } from './refusal.js';
import { RequestQueue } from './request-queue.js';
import type { SoftResolver } from './resolver.js';
import type { SoftWindow } from './window.js';

/** The queues and the protection of one connection. A link moves the bytes. */
export class SoftQueuePair implements QueuePair {
  readonly requests: RequestQueue;
  readonly receives: ReceiveQueue;
  /** The keys that serve only this queue pair, which the key table keeps up to date. */
  readonly grants = new Set<Grant>();
  /** The local port that was asked for. A link that binds it for itself closes this first. */
  heldPort: HeldPort | undefined = undefined;
  /** Why a faster link gave way. It is worth a warning only if a slower one then connects. */
  slowPathCause: string | undefined = undefined;
  private connection: Connection | undefined = undefined;
  /** A way to connect for each link that has not had its turn. */
  private untried: (() => Connection | undefined)[] = [];
  private over = false;

  constructor(
    private readonly device: SoftDevice,
    readonly domain: Domain,
    readonly options: QueuePairOptions,
    private readonly events: QueuePairEvents,
  ) {
    this.requests = new RequestQueue(events);
    this.receives = new ReceiveQueue(
      events,
      options.sharedQueue as SoftSharedQueue | undefined,
      () => this.submit(),
      (options.receiveQueue as SoftCompletionQueue).onSolicited,
    );
  }

  connect(
    remote: SocketAddress,
    privateData: Uint8Array,
    given: DialParameters,
    resolver?: Resolver,
  ): void {
    const parameters = { ...given, ...(resolver as SoftResolver | undefined)?.handOver() };
    const { outage, links, queuePairs } = this.device;
    queuePairs.add(this);
    if (!this.claimSource(remote, parameters)) return;
    if (outage === undefined) {
      this.untried = links.map((link) => () => link.connect(this, remote, privateData, parameters));
    }
    const detail = outage ?? 'no link in use reaches that peer';
    this.tryNextLink({ reason: 'unreachable', detail });
  }

  get isUnanswered(): boolean {
    return this.connection?.isUnanswered === true;
  }

  /** Checks the local address and port alike for every link, and ends the attempt if they are bad. */
  private claimSource(remote: SocketAddress, parameters: DialParameters): boolean {
    const { localAddress, localPort: port = 0 } = parameters;
    if (localAddress === undefined && port === 0) return true;
    const address = localAddress ?? (isIPv4(remote.address) ? '0.0.0.0' : '::');
    try {
      if (isIPv4(address) !== isIPv4(remote.address)) throw new Error('it is of another family');
      const held = holdPort({ address, port });
      if (port === 0) held.close();
      else this.heldPort = held;
      return true;
    } catch (cause) {
      const detail = `it cannot start from ${address} port ${port}: ${(cause as Error).message}`;
      this.ended({ reason: 'unreachable', detail, cause });
      return false;
    }
  }

  accept(
    request: IncomingConnection,
    privateData: Uint8Array,
    parameters: ConnectionParameters,
  ): void {
    const { outage, queuePairs } = this.device;
    const taken = (request as SoftRequest).take();
    queuePairs.add(this);
    if (outage === undefined) {
      this.connection = taken.accept(this, privateData, parameters);
    } else {
      taken.drop();
      this.ended({ reason: 'accept-error', detail: outage });
    }
  }

  postRequest(request: WorkRequest): void {
    if (this.over) return;
    if (request.operation !== 'bind') this.requests.post(request);
    else this.requests.post(request, (request.window as SoftWindow).prepare(request, this));
  }

  postReceive(receive: WorkRequest): void {
    if (!this.over) this.receives.post(receive);
  }

  submit(): void {
    this.connection?.submit();
  }

  disconnect(): void {
    this.connection?.disconnect();
  }

  close(): void {
    this.over = true;
    this.connection?.close();
    this.connection = undefined;
    this.heldPort?.close();
    this.requests.clear();
    this.receives.close();
    for (const grant of this.grants) this.device.keys.revoke(grant);
    this.device.queuePairs.delete(this);
  }

  sever(detail: string): void {
    this.connection?.sever({ reason: 'broken', detail });
  }

  // The rest is for links.

  /** Connects by the next link that will, or reports `failure`. The last attempt must be closed. */
  tryNextLink(failure: ConnectionEnd): void {
    this.connection = undefined;
    while (this.connection === undefined && this.untried.length > 0) {
      this.connection = this.untried.shift()?.();
    }
    if (this.connection === undefined) this.ended(failure);
  }

  established(connection: ConnectionInfo): void {
    if (this.slowPathCause !== undefined) {
      warnOfSlowPath(
        'A connection on this host is using TCP, not shared memory',
        this.slowPathCause,
      );
    }
    this.requests.maxReadsOut = connection.maxReadsOut;
    this.events.established(connection);
  }

  ended(end: ConnectionEnd): void {
    if (this.over) return;
    this.over = true;
    this.events.ended(end);
  }

  /** Checks what the peer asks for. If it may have it, points `cursor` there. */
  authorize(
    cursor: Cursor,
    key: number,
    addressHigh: number,
    addressLow: number,
    length: number,
    access: number,
  ): Refusal | undefined {
    const grant = this.device.keys.find(key);
    if (grant === undefined) return 'key';
    const { terms } = grant;
    const { registration, scope } = terms;
    if (terms.domain !== this.domain || (scope !== undefined && scope !== this)) return 'key';
    if (registration.bytes.length === 0) return 'key';
    if ((terms.access & access) === 0) return 'rights';
    // Inexact above 2^53, which is far out of any bounds.
    const offset = (addressHigh >>> 0) * 2 ** 32 + (addressLow >>> 0) - registration.remoteAddress;
    if (offset < terms.offset || offset + length > terms.offset + terms.length) return 'bounds';
    cursor.overRange(registration, offset < 2 ** 31 ? offset | 0 : offset, length, grant);
    return undefined;
  }

  mayInvalidate(key: number): boolean {
    return this.device.keys.find(key)?.terms.scope === this;
  }

  invalidate(key: number): void {
    const grant = this.device.keys.find(key);
    if (grant?.terms.scope === this) this.device.keys.revoke(grant);
  }
}
